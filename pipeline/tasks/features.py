"""Extracts a frozen backbone's pooled, L2-normalised features, with the images split over the
ranks.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.content import ImageFiles, InputChangedError
from pipeline.data.images.augment import centre_view, stack_views
from pipeline.data.images.decoding import BadImageError, decode
from pipeline.data.images.value_range import Scaling
from pipeline.data.sources.files import read_in_order
from pipeline.errors import UsageError
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.stopping import hangs
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch, load_batches, to_device
from pipeline.train.world import World


def load_own_share(
    files: Sequence[Location], config: Config, world: World, scaling: Scaling = None
) -> Iterator[Batch]:
    """Yields this rank's share of the image files, as batches of centre crops."""

    def build(positions: range) -> Batch:
        batch, flaws = _load_batch(files, config, scaling, positions)
        for position, flaw in flaws.items():
            raise UsageError(f"{files[position]}: {flaw}. Replace it or take it out.")
        return batch

    own = world.batches_of(len(files), config.train.device_batch_size)
    return load_batches(build, own, world, config.data.loader_workers)


def load_readable(
    files: Sequence[Location], config: Config, world: World, scaling: Scaling, flaws: dict[int, str]
) -> Iterator[Batch]:
    """Yields batches as `load_own_share` does, but skips each image that does not decode.

    Its position and the reason are added to `flaws`.
    """
    own = world.batches_of(len(files), config.train.device_batch_size)
    build = partial(_load_batch, files, config, scaling)
    for batch, skipped in load_batches(build, own, world, config.data.loader_workers):
        flaws |= skipped
        if batch:
            yield batch


def _load_batch(
    files: Sequence[Location], config: Config, scaling: Scaling, positions: range
) -> tuple[Batch, dict[int, str]]:
    """Returns the centre crops of these files, and why each of the others does not decode."""
    views, flaws = [], {}
    for position, content in read_in_order(files[0], lambda n: files[n].read_bytes(), positions):
        try:
            views.append(centre_view(decode(content, scaling), config.data))
        except BadImageError as error:
            flaws[position] = str(error)
    return stack_views(views) if views else {}, flaws


def require_unchanged(images: ImageFiles, world: World) -> None:
    """Raises on every rank if an image has changed since the run was planned."""
    world.gather(None)  # every rank has read its share
    failure = None
    try:
        if world.is_rank_zero:
            hangs.heartbeat(expect_next_batch=False)  # touched files are hashed again
            images.require_unchanged()
    except InputChangedError as error:
        failure = error
    if failure := world.broadcast(failure):
        raise failure


@torch.no_grad()
def extract_features(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> np.ndarray:
    """Returns the features of all ranks' batches, as (images, channels), on every rank.

    The backbone must be on the device and in eval mode.
    """
    own = [torch.zeros(0, backbone.pooled_channels)]
    own += (_unit_features(backbone, batch, config, world).cpu() for batch in batches)
    return np.concatenate(world.gather(torch.cat(own).numpy()))


@torch.no_grad()
def features_on_device(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> Tensor:
    """Returns what `extract_features` does, but on the device. It suits some thousand images.

    The ranks exchange them as gradients are exchanged, and no batch waits for the device.
    """
    none = torch.zeros(0, backbone.pooled_channels, device=world.device)
    own = torch.cat([none, *(_unit_features(backbone, batch, config, world) for batch in batches)])
    return join_shares(own, world)


def join_shares(own: Tensor, world: World) -> Tensor:
    """Returns every rank's rows in rank order. Each rank gives its own, on its device."""
    counts = world.gather(len(own))
    return world.sum(F.pad(own, (0, 0, sum(counts[: world.rank]), sum(counts[world.rank + 1 :]))))


def _unit_features(backbone: Backbone, batch: Batch, config: Config, world: World) -> Tensor:
    """Returns one batch's pooled features at length 1, in fp32 and on the device."""
    with choose_precision(config.train.precision, world.device).autocast():
        pooled = backbone.pooled(backbone.normalise(to_device(batch, world.device)))
    return F.normalize(pooled.float(), dim=1)


def checked_features(
    backbone: Backbone,
    batches: Iterator[Batch],
    total: int,
    images: ImageFiles,
    config: Config,
    world: World,
) -> np.ndarray:
    """Places the backbone and extracts the features of `total` images, with a progress bar.

    Raises if an image has changed since the run was planned, or if a feature is not finite.
    """
    choose_precision(config.train.precision, world.device).place(backbone)
    if world.is_rank_zero:
        batches = _with_progress(batches, total, world)
    features = extract_features(backbone.eval(), batches, config, world)
    require_unchanged(images, world)
    if not np.isfinite(features).all():
        raise UsageError(
            "The backbone's features are not finite, so its training has diverged. Give "
            "another --backbone or, if this is in fp16, set train.precision=fp32."
        )
    return features


def _with_progress(batches: Iterator[Batch], images: int, world: World) -> Iterator[Batch]:
    """Yields the batches while showing a progress bar, at the pace of rank 0."""
    with progress_bar("Extracting features", images) as advance:
        for batch in batches:
            yield batch
            done = min(images, len(batch["pixels"]) * world.size)
            images -= done
            advance(done)
