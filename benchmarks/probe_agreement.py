"""Shows whether `probe.fast` ranks backbones as the SVMs do, on the same features.

python -m benchmarks.probe_agreement BACKBONE ... --data ROOT --size 112 --noise 0 0.1 0.2

ROOT is what `probe.data` takes. The classes of class folders are scored one by one, as VOC's are.
Noise on the weights gives more backbones, some of them as close as two checkpoints of a run.
"""

import argparse
from itertools import combinations

import numpy as np
import torch
from scipy.stats import spearmanr

from pipeline.config import Config, DataConfig, ProbeConfig
from pipeline.data.content import Hasher
from pipeline.io.storage import Location, storage_root
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_settings import configured_preprocessing
from pipeline.model.backbone_sources import find_backbone
from pipeline.pretrain.bootstrap import Score
from pipeline.pretrain.probes import labelled_score, open_probe
from pipeline.tasks import svm
from pipeline.tasks.features import features_on_device, load_own_share
from pipeline.train.device import choose_precision
from pipeline.train.world import World


@torch.no_grad()
def with_noise(backbone: Backbone, share: float) -> Backbone:
    """Multiplies each weight of a matrix by a random factor around 1, with this deviation."""
    torch.manual_seed(round(1000 * share))
    for weight in backbone.parameters():
        if weight.ndim > 1:
            weight.mul_(1 + share * torch.randn_like(weight))
    return backbone.eval()


def print_agreement(scores: list[tuple[Score, Score]]) -> None:
    """Prints the rank correlation, and the pairs of backbones that the two probes order apart."""
    values = np.array([[score.value for score in pair] for pair in scores])
    pairs = [
        (a.value - b.value, c.value - d.value, a.error_of_gain(b))
        for (a, c), (b, d) in combinations(scores, 2)
    ]
    swapped = [(abs(gain), error) for gain, fast, error in pairs if gain * fast < 0]
    clear = sum(gain > error for gain, error in swapped)
    print(
        f"Spearman {spearmanr(values[:, 0], values[:, 1]).statistic:.3f}. {len(swapped)} of "
        f"{len(pairs)} pairs are swapped. In {clear} of those the SVMs' difference exceeds its "
        "standard error."
    )


def main() -> None:
    """Prints both probes' mAP for each backbone, and then how well they agree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--noise", type=float, nargs="+", default=[0.0])
    args, world = parser.parse_args(), World.single_process()
    config = Config(data=DataConfig(image_size=args.size))
    data, scores = open_probe(Location.parse(args.data), Hasher()), []
    labels, fitted = data.labels, len(data.images.train)
    if labels.ndim == 1:
        labels = np.where(labels[:, None] == np.unique(labels), svm.POSITIVE, svm.NEGATIVE)
    files = data.files
    batches = list(load_own_share(files, config, world, configured_preprocessing(config)))
    print("| Backbone | Noise | SVMs | probe.fast |\n" + "| --- " * 4 + "|")
    for name in args.backbones:
        weights = find_backbone(name, storage_root(), config).load()
        for share in args.noise:
            backbone = with_noise(weights.module(), share)
            choose_precision("auto", world.device).place(backbone)
            features = features_on_device(backbone, batches, config, world)
            plain, fast = (
                labelled_score(
                    features, labels, fitted, Config(probe=ProbeConfig(fast=each)), world
                )
                for each in (False, True)
            )
            scores.append((plain, fast))
            print(f"| {name} | {share:g} | {plain.value:.1f} | {fast.value:.1f} |", flush=True)
    print_agreement(scores)


if __name__ == "__main__":
    main()
