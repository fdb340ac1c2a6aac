"""`virtex caption`: captions images with a run's model."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.subset import Subset
from pipeline.errors import UsageError
from pipeline.inference.captioner import MAX_LENGTH_PENALTY, Search
from pipeline.inference.captions import Request, caption_inputs, data_config_of
from pipeline.inference.inputs import Given, inputs_from_paths, inputs_from_subset
from pipeline.io.overwriting import require_no_input
from pipeline.io.serialization import to_json
from pipeline.io.storage import Location, access_errors
from pipeline.runs.folder import RunFolder
from pipeline.runtime import arguments
from pipeline.runtime.arguments import CAPTION_FORMATS

log = logging.getLogger(__name__)


def caption(
    run_name: str,
    storage: Location,
    request: Request,
    images: Sequence[Given] = (),
    *,
    dataset: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    out: Location | None = None,
    file_format: str | None = None,
) -> dict[str, Any]:
    """Captions the images or a split of a dataset, and writes the captions to `out` if given."""
    if bool(images) == bool(dataset):
        raise UsageError("Name either images and folders, or a sharded dataset with --data.")
    if split and not dataset:
        raise UsageError("--split is for a sharded dataset. Name one with --data.")
    limit = arguments.optional_whole_number("limit", limit, 1)
    default_format = "coco" if out and out.name.lower().endswith(".json") else "text"
    file_format = arguments.choice("format", file_format or default_format, CAPTION_FORMATS)
    if out:
        require_no_input(out, [*images, request.ids])
        require_writable_file(out)

    run = RunFolder(storage, run_name)
    data = data_config_of(run)
    if dataset:
        subset = _open_split(DatasetFolder(storage, dataset), split)
        if not data.value_range and isinstance(subset.scaling, tuple):
            data = replace(data, value_range=subset.scaling)
        inputs = inputs_from_subset(subset.slice(0, limit or len(subset)), data)
    else:
        inputs = inputs_from_paths(images)[:limit]
    result = caption_inputs(run, data, inputs, request)
    if not result["captions"]:
        raise UsageError("No image could be read, for the reasons above. Fix or replace them.")

    if out:
        with access_errors(out, "write"):
            out.write_bytes(f"{format_captions(result, file_format)}\n".encode())
    if request.attention:
        log.info("Attention maps: %s", result["attention_page"])
    return result


def make_request(
    beam: int,
    length_penalty: float,
    batch_size: int,
    attention: Location | None,
    ids: Location | None = None,
    value_range: Sequence[float] | None = None,
) -> Request:
    """Returns the options of captioning. Raises UsageError for a number out of range."""
    penalty = float(arguments.number("length_penalty", length_penalty, 0, MAX_LENGTH_PENALTY))
    search = Search(arguments.whole_number("beam", beam), penalty)
    size = arguments.whole_number("batch_size", batch_size)
    return Request(search, size, attention, ids, arguments.value_range(value_range))


def format_captions(result: dict[str, Any], file_format: str) -> str:
    """Returns the captions as tab-separated text, COCO's results format or the whole result."""
    rows = result["captions"]
    if file_format == "text":
        return "\n".join(f"{row['image']}\t{row['caption']}" for row in rows)
    if file_format == "coco":
        return to_json([{"image_id": row["image_id"], "caption": row["caption"]} for row in rows])
    return to_json(result)


def require_writable_file(out: Location) -> None:
    """Raises UsageError if `out` cannot be written. This comes first: the work may take hours."""
    with access_errors(out, "write"):
        if out.is_folder():
            raise UsageError(f"--out {out} is a folder. Name a file.")
        probe = out.parent / f".{out.name}.write-check"
        probe.write_bytes(b"")
        probe.delete()


def _open_split(dataset: DatasetFolder, name: str | None) -> Subset:
    """Returns the named split of a dataset: by default its only one, or else "val"."""
    splits = dataset.require_splits()
    name = name or (next(iter(splits)) if len(splits) == 1 else "val")
    if name not in splits:
        raise UsageError(
            f'Dataset "{dataset.name}" has no split "{name}". Pass --split with one of '
            f"{', '.join(splits)}."
        )
    return Subset.of(dataset, splits[name])
