"""Zero-shot top-1, and the precision of a search's first ten images, for runs on class folders.

    python -m benchmarks.zero_shot RUN ... --data ROOT [--scorings]

ROOT has class folders under `train/` and `val/`, and a `labels.csv` with the columns `folder` and
`label`. Each label is used as it is written there, without a prompt. `--scorings` compares the ways
to score a captioner instead, on every fourth training image.
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import torch
from torch import Tensor

from pipeline import api
from pipeline.data.augment import centre_view
from pipeline.data.seeds import generator
from pipeline.inference.inputs import batch_outputs, inputs_from_paths
from pipeline.inference.matching import Matcher, load_matcher
from pipeline.io.storage import storage_root
from pipeline.model.objectives.base import Example
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.runs.folder import RunFolder
from pipeline.train.world import World

TOP = 10


def print_scores(run: str, root: Path, labels: dict[str, str]) -> None:
    """Prints a run's top-1 from `virtex predict`, and its precision by `virtex search`'s scorer.

    The images are read once for all labels, where the command would read them for each.
    """
    texts = list(labels.values())
    rows = api.predict(run, root / "val", labels=texts)["predictions"]
    top1 = 100 * mean(row["label"] == labels[Path(row["image"]).parent.name] for row in rows)
    print(f"{run}: zero-shot top-1 {top1:.1f} on {len(rows)} validation images")

    world = World.single_process()
    matcher = load_matcher(RunFolder(storage_root(), run), world.device)
    score = matcher.scorer(list(map(matcher.query, texts)))
    inputs = inputs_from_paths([root / "val", root / "train"])
    batches = batch_outputs(lambda x: score(*matcher.features(x)), inputs, 32, matcher.data, world)
    scores = np.concatenate([batch.rows for batch in batches])
    assert len(scores) == len(inputs)
    truth = np.array([labels[Path(each.name).parent.name] for each in inputs])
    for name, count in (("val", len(rows)), ("train and val", len(inputs))):
        first = np.argsort(-scores[:count], axis=0)[:TOP]
        precision = 100 * (truth[first] == texts).mean(0)
        print(f"{run}: precision at {TOP} {precision.mean():.1f} in the {count} images of {name}")
        print("  " + ", ".join(map("{} {:.0f}".format, texts, precision)))


def scorings(matcher: Matcher, pixels: Tensor, labels: list[str]) -> Iterator[tuple[str, Tensor]]:
    """Yields each way to score a captioner, with its scores (images, labels)."""
    model, queries = matcher.model, list(map(matcher.query, labels))
    assert isinstance(model, Bicaptioning)

    def likelihoods(grid: Tensor, with_end: bool) -> Tensor:
        columns = []
        for query in queries:
            targets = model.targets([Example(list(query.tokens), generator("query"))] * len(grid))
            losses = sum(model.token_losses(grid, targets).values(), torch.zeros(1))
            columns.append(-losses.view(len(grid), -1)[:, : None if with_end else -1].sum(1))
        return torch.stack(columns, 1)

    grid, pooled = matcher.features(pixels)
    grey = matcher.features(torch.full_like(pixels[:1], 128))[0]
    yield "likelihood with the end token", likelihoods(grid, with_end=True)
    yield "likelihood", (plain := likelihoods(grid, with_end=False))
    yield "likelihood over that of a grey image", plain - likelihoods(grey, with_end=False)
    yield "likelihood over that of zero features", plain - likelihoods(0 * grey, with_end=False)
    yield "likelihood over its mean in these images", plain - plain.logsumexp(0)
    if matcher.has_joint_space:
        yield "cosine similarity", matcher.scorer(queries)(grid, pooled)


@torch.no_grad()
def print_scorings(run: str, root: Path, labels: dict[str, str]) -> None:
    """Prints the top-1 and the precision of each way to score, on a quarter of `train/`."""
    matcher = load_matcher(RunFolder(storage_root(), run), torch.device("cpu"))
    inputs = inputs_from_paths([root / "train"])[::4]
    truth = torch.tensor([list(labels).index(Path(each.name).parent.name) for each in inputs])
    crops = np.stack([centre_view(each.load(), matcher.data).pixels for each in inputs])
    for name, scores in scorings(matcher, torch.from_numpy(crops), list(labels.values())):
        top1 = (scores.argmax(1) == truth).float().mean()
        precision = (truth[scores.topk(TOP, 0).indices] == torch.arange(len(labels))).float().mean()
        print(f"{run}: {name}: top-1 {100 * top1:.1f}, precision at {TOP} {100 * precision:.1f}")


def main() -> None:
    """Scores each run of the storage $VIRTEX_STORAGE."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scorings", action="store_true")
    args = parser.parse_args()
    with (args.data / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        labels = {row["folder"]: row["label"] for row in csv.DictReader(file)}
    for run in args.runs:
        (print_scorings if args.scorings else print_scores)(run, args.data, labels)


if __name__ == "__main__":
    main()
