"""Times pretraining's validation, probes and previews on samples of their images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.shards.reader import Reader
from pipeline.pretrain.assembly import Assembly
from pipeline.pretrain.validation import CHUNK, Validation
from pipeline.train.timing import seconds_of
from pipeline.train.world import World

SAMPLE_SECONDS = 0.7
"""A sample grows until it takes this long, so that fixed costs are a small part of it."""
GROWTH = 4
WARM_SECONDS = 10.0
"""A first sample that takes longer than this is not mostly warm-up, so it is not repeated."""


@dataclass(frozen=True)
class EvaluationTimes:
    """The seconds of one evaluation of each kind; 0 if the run has none."""

    validation: float
    preview: float
    probe: float
    unlabelled_probes: float


@torch.no_grad()
def time_evaluations(parts: Assembly, config: Config, world: World) -> EvaluationTimes:
    """Returns the time of each evaluation, and leaves the model in eval mode. All ranks call it."""
    backbone = parts.pretraining.model.eval().backbone
    preview = labelled = unlabelled = 0.0
    if probe := parts.probe:
        score = partial(probe.score_features, config=config, world=world)
        extract = partial(probe.features, backbone, config, world)
        labelled = _time_probe(extract, score, probe.images, config, world)
    if baseline := parts.baseline:
        extract = partial(baseline.sample.features, backbone, config, world)
        images = len(baseline.sample)
        unlabelled = _time_probe(extract, baseline.score_features, images, config, world)
    for _ in range(2) if parts.preview else ():  # the first one loads a font
        assert parts.preview
        preview = seconds_of(partial(parts.preview.run, 0), world)
    validation = _time_validation(parts.pretraining.validation)
    return EvaluationTimes(validation, preview, labelled, unlabelled)


def _time_validation(whole: Validation) -> float:
    """Returns the time of one validation."""
    config, world, subset = whole.config, whole.world, whole.reader.subset

    def validate(images: int) -> None:
        reader = Reader(subset.slice(0, images), config.data)
        Validation(whole.model, reader, whole.tokenizer, config, world).metrics()

    return _scaled_seconds(validate, CHUNK * world.size, len(subset), world)


def _time_probe(
    features_of: Callable[[int], Tensor],
    score: Callable[[Tensor], object],
    images: int,
    config: Config,
    world: World,
) -> float:
    """Returns the time of a probe: its features by a sample, and its classifier at full size."""
    samples: list[Tensor] = []

    def extract(most: int) -> None:
        samples[:] = [features_of(most)]

    first = config.train.device_batch_size * world.size
    extracting = _scaled_seconds(extract, first, images, world)
    features = _repeated(samples[0], images)
    return extracting + seconds_of(partial(score, features), world)


def _scaled_seconds(run: Callable[[int], None], first: int, total: int, world: World) -> float:
    """Returns the time that `run(total)` would take, from calls with fewer images."""

    def timed(images: int) -> float:
        return world.broadcast(seconds_of(partial(run, images), world))

    images = min(first, total)
    if (seconds := timed(images)) < WARM_SECONDS:
        seconds = timed(images)
    while seconds < SAMPLE_SECONDS and images < total:
        images = min(GROWTH * images, total)
        seconds = timed(images)
    return seconds * total / images


def _repeated(features: Tensor, rows: int) -> Tensor:
    """Returns so many features: the given ones, then copies with as much noise as they differ."""
    more = features[torch.arange(len(features), rows) % len(features)]
    noise = torch.randn_like(more) * features.std(0, correction=0)
    return torch.cat([features[:rows], F.normalize(more + noise, dim=1)])
