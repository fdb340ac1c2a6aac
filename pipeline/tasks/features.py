"""Extracts a frozen backbone's pooled, L2-normalised features. The ranks share the images."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.content import ImageFiles, InputChangedError
from pipeline.data.image_set import Sample
from pipeline.data.images.preprocessing import Preprocessing
from pipeline.inference.map_images import (
    LOCAL_THREADS,
    REMOTE_THREADS,
    image_batches,
    map_images,
    require_finite,
)
from pipeline.io.storage import Location
from pipeline.model.backbone import Backbone
from pipeline.model.backbone_settings import configured_preprocessing
from pipeline.stopping import hangs
from pipeline.train.device import choose_precision
from pipeline.train.loader import Batch
from pipeline.train.world import World


def load_own_share(
    files: Sequence[Location],
    config: Config,
    world: World,
    preprocessing: Preprocessing | None = None,
    *,
    progress: str | None = None,
    unreadable: dict[int, str] | None = None,
) -> Iterator[Batch]:
    """Yields this rank's share of the image files, as batches of centre crops.

    `preprocessing` is by default that of the config. The keywords are those of `image_batches`.
    """
    steps = preprocessing or configured_preprocessing(config)
    return image_batches(
        files,
        lambda file: steps.pixels(Sample(file.relative, folder=Location(file.base)).read()),
        config.train.device_batch_size,
        world,
        workers=config.data.loader_workers,
        threads=REMOTE_THREADS if files and not files[0].is_local else LOCAL_THREADS,
        progress=progress,
        unreadable=unreadable,
    )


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


def features_of(
    files: Sequence[Location],
    backbone: Backbone,
    config: Config,
    world: World,
    unreadable: dict[int, str] | None = None,
) -> np.ndarray:
    """Places the backbone, and returns the files' features on every rank, with a progress bar.

    With `unreadable`, files that do not decode are left out, and added to it on every rank. Raises
    UsageError if a feature is not finite.
    """
    choose_precision(config.train.precision, world.device).place(backbone)
    steps, label = backbone.preprocessing, "Extracting features"
    batches = load_own_share(files, config, world, steps, progress=label, unreadable=unreadable)
    features = extract_features(backbone.eval(), batches, config, world)
    if unreadable is not None:
        for others in world.gather(dict(unreadable)):
            unreadable |= others
    return require_finite(torch.from_numpy(features)).numpy()
