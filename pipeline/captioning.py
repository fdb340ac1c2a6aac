"""`caption_images`, which captions images from Python. `pipeline.api.caption` has more options."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pipeline.config import CaptionConfig
from pipeline.runtime.arguments import CAPTION_BATCH_SIZE
from pipeline.runtime.calls import api_call

if TYPE_CHECKING:
    from pipeline.inference.inputs import Given


@api_call
def caption_images(
    run: str,
    images: Given | Iterable[Given],
    storage: str | os.PathLike[str] | None = None,
    *,
    beam: int = CaptionConfig.beam,
    length_penalty: float = 0.0,
    batch_size: int = CAPTION_BATCH_SIZE,
    attention: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Captions files, folders, URLs or Pillow images with a finished run's model.

    Returns what `virtex caption --json` prints: `captions`, each with `image`, `caption` and
    `log_prob`, in the order given, and `unreadable`. `attention` is a folder for attention maps.
    """
    # Imported here, so that importing this module does not import torch.
    from PIL import Image

    from pipeline.inference.captioner import Search
    from pipeline.inference.captions import Request, caption_inputs, data_config_of
    from pipeline.inference.inputs import inputs_from_paths
    from pipeline.io.storage import Location, storage_root
    from pipeline.runs.folder import RunFolder

    pictures = Location.parse(attention) if attention else None
    request = Request(Search(beam, length_penalty), batch_size, pictures)
    folder = RunFolder(storage_root(storage), run)
    data = data_config_of(folder)
    several = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
    return caption_inputs(folder, data, inputs_from_paths(several), request)
