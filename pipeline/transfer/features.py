"""A frozen backbone's pooled, L2-normalised features of image files, shared out over the ranks."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.config import Config
from pipeline.data.augment import centre_view
from pipeline.data.images import BadImageError, decode
from pipeline.data.pixels import network_input, stack_views
from pipeline.errors import UsageError
from pipeline.model.backbone import Backbone
from pipeline.storage import Location
from pipeline.train.loader import Batch, load_ahead, to_device
from pipeline.train.precision import choose_precision
from pipeline.train.world import World

READS_AT_ONCE = 16


def own_batches(files: Sequence[Location], config: Config, world: World) -> Iterator[Batch]:
    """This rank's share of the files, as centre crops. The batches do not depend on the ranks."""
    size = config.train.device_batch_size
    starts = range(0, len(files), size)

    def build(start: int) -> Batch:
        group = files[start : start + size]
        with ThreadPoolExecutor(1 if group[0].is_local else READS_AT_ONCE) as readers:
            contents = list(readers.map(Location.read_bytes, group))
        views = []
        for file, content in zip(group, contents, strict=True):
            try:
                views.append(centre_view(decode(content), config.data))
            except BadImageError as error:
                raise UsageError(f"{file}: {error}. Replace it or take it out.") from error
        return stack_views(views)

    own = [starts[number] for number in world.share_of(len(starts))]
    return load_ahead(build, own, world, config.data.loader_workers)


@torch.no_grad()
def all_features(
    backbone: Backbone, batches: Iterable[Batch], config: Config, world: World
) -> np.ndarray:
    """(files, channels), on every rank. The backbone is on the device and in eval mode."""
    precision = choose_precision(config.train.precision, world.device)
    own = [torch.zeros(0, backbone.channels)]
    for batch in batches:
        with precision.autocast():
            pooled = backbone.pooled(network_input(to_device(batch, world.device)))
        own.append(F.normalize(pooled.float(), dim=1).cpu())
    return np.concatenate(world.gather(torch.cat(own).numpy()))
