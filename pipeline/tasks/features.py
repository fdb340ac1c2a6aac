"""Extracts a frozen backbone's pooled, L2-normalised features, with the images split over the
ranks.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.content import ImageFiles, InputChangedError
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.data.images.value_range import Scaling
from pipeline.errors import UsageError
from pipeline.inference.map_images import LOCAL_THREADS, REMOTE_THREADS, image_batches, map_images
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.stopping import hangs
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch
from pipeline.train.world import World


def load_own_share(
    files: Sequence[Location],
    config: Config,
    world: World,
    preprocessing: Preprocessing | Scaling = None,
    *,
    progress: str | None = None,
    unreadable: dict[int, str] | None = None,
) -> Iterator[Batch]:
    """Yields this rank's share of the image files, as batches of centre crops.

    The other arguments are those of `image_batches`.
    """
    if isinstance(preprocessing, Preprocessing):
        steps = preprocessing
    else:
        given = preprocessing if isinstance(preprocessing, tuple) else None
        steps = Preprocessing().with_settings(config.data).with_range(given)
    return image_batches(
        files,
        lambda file: steps.pixels(file.read_bytes()),
        config.train.device_batch_size,
        world,
        workers=config.data.loader_workers,
        threads=REMOTE_THREADS if files and not files[0].is_local else LOCAL_THREADS,
        progress=progress,
        unreadable=unreadable,
    )


def load_readable(
    files: Sequence[Location], config: Config, world: World, scaling: Scaling, flaws: dict[int, str]
) -> Iterator[Batch]:
    """Yields batches as `load_own_share` does, but skips each image that does not decode."""
    return load_own_share(files, config, world, scaling, unreadable=flaws)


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


def extract_features(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> np.ndarray:
    """Returns the features of all ranks' batches, as (images, channels), on every rank.

    The backbone must be on the device and in eval mode.
    """
    own = [torch.zeros(0, backbone.pooled_channels)]
    own += (each.cpu() for each in _unit_features(backbone, batches, config, world))
    return np.concatenate(world.gather(torch.cat(own).numpy()))


def features_on_device(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> Tensor:
    """Returns what `extract_features` does, but on the device. It suits some thousand images.

    The ranks exchange them as gradients are exchanged, and no batch waits for the device.
    """
    none = torch.zeros(0, backbone.pooled_channels, device=world.device)
    own = torch.cat([none, *_unit_features(backbone, batches, config, world)])
    return join_shares(own, world)


def join_shares(own: Tensor, world: World) -> Tensor:
    """Returns every rank's rows in rank order. Each rank gives its own, on its device."""
    counts = world.gather(len(own))
    return world.sum(F.pad(own, (0, 0, sum(counts[: world.rank]), sum(counts[world.rank + 1 :]))))


def _unit_features(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> Iterator[Tensor]:
    """Yields each batch's pooled features at length 1, in fp32 and on the device."""

    def pool(batch: Batch) -> Tensor:
        return backbone.pooled(backbone.normalise(batch))

    for _, pooled in map_images(pool, batches, world, config.train.precision):
        yield F.normalize(pooled.float(), dim=1)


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
