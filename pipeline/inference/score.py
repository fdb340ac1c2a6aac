"""`virtex score`: reads captions and references in COCO's formats, and scores them."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from pipeline.data.sources.coco import read_json
from pipeline.errors import UsageError, shortened_list
from pipeline.inference.scoring import caption_scores, require_spice
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

MAX_CAPTION_CHARACTERS = 10_000
"""A limit is needed because ROUGE-L's time grows with the product of two captions' lengths."""

_ROW = '{"image_id": 42, "caption": "a dog"}'


def score(
    results: Location, references: Location, *, spice: bool = False, subset: bool = False
) -> dict[str, Any]:
    """Returns the scores of the references' images, and the ids that only one file has.

    Only with `subset` may the results lack some of those images.
    """
    if spice:
        require_spice()
    written, expected = read_results(results), read_references(references)
    matched = {key: caption for key, caption in written.items() if key in expected}
    if not matched:
        raise UsageError(
            f"{results} ({shortened_list(written, 3)}) and {references} "
            f"({shortened_list(expected, 3)}) "
            "have no image id in common. Give the references of these images, or caption them "
            f"with --ids {references}."
        )
    missing = [key for key in expected if key not in written]
    unknown = [key for key in written if key not in expected]
    if missing and not subset:
        raise UsageError(
            f"{results} has no caption for {len(missing):,} of the {len(expected):,} images of "
            f"{references}: {shortened_list(missing)}. Caption them too or, if you mean to score "
            "only a part, add --subset."
        )
    if unknown:
        log.warning(
            "%d of the %d images in %s are unknown to the references, and not scored: %s.",
            *(len(unknown), len(written), results, shortened_list(unknown)),
        )
    return {
        "metrics": caption_scores(matched, expected, spice=spice),
        "images": len(matched),
        "missing": missing,
        "unknown": unknown,
    }


def read_results(file: Location) -> dict[str, str]:
    """Returns each image's caption from a results file, by image id.

    Ids become text, as one tool writes 7 where another writes "7".
    """
    content = read_json(file)
    if isinstance(content, dict) and "annotations" in content:
        raise UsageError(
            f"{file} is an annotation file. Give the results file first, and the annotation file "
            "second."
        )
    if isinstance(content, dict):  # what `virtex caption --json` prints
        content = content.get("captions")
    if not isinstance(content, list) or not content:
        raise UsageError(f"{file} holds no results. It should be a JSON list of {_ROW}.")
    captions: dict[str, str] = {}
    for number, key, caption in _parse_rows(content, f"{file}: entry"):
        if key in captions:
            raise UsageError(
                f"{file}: entry {number} is a second caption for image {key}. Keep one caption "
                "per image."
            )
        captions[key] = caption
    return captions


def read_references(file: Location) -> dict[str, list[str]]:
    """Returns each image's reference captions from an annotation file, by image id."""
    content = read_json(file)
    rows = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(rows, list) or not rows:
        raise UsageError(
            f'{file} holds no references. It should have "annotations", a list of {_ROW}, as '
            "COCO's captions_val2017.json has."
        )
    captions: dict[str, list[str]] = {}
    for _, key, caption in _parse_rows(rows, f"{file}: annotation", as_sharded=True):
        captions.setdefault(key, []).append(caption)
    return captions


def _parse_rows(
    rows: list[Any], where: str, as_sharded: bool = False
) -> Iterator[tuple[int, str, str]]:
    """Checks the rows, and yields the row number, image id and text of each caption.

    With `as_sharded`, a caption may also be null or a list, as `virtex shard` allows.
    """
    for number, row in enumerate(rows, 1):
        for field in ("image_id", "caption"):
            if not isinstance(row, dict) or field not in row:
                raise UsageError(f'{where} {number} has no "{field}". Each should be like {_ROW}.')
        key, caption = row["image_id"], row["caption"]
        if isinstance(key, float) and key.is_integer():  # as pandas writes a column with gaps
            key = int(key)
        if isinstance(key, bool) or not isinstance(key, int | str):
            raise UsageError(
                f'{where} {number} has the "image_id" {key!r:.40}. Use a whole number or text.'
            )
        for text in caption if as_sharded and isinstance(caption, list) else [caption]:
            if as_sharded and text is None:
                log.warning("%s %d has a null caption, which is left out.", where, number)
            else:
                yield number, str(key).strip(), _require_caption_text(text, f"{where} {number}")


def _require_caption_text(caption: Any, where: str) -> str:
    """Returns the caption, or raises UsageError if it is not text or is too long."""
    if not isinstance(caption, str):
        raise UsageError(f'{where} has the "caption" {json.dumps(caption):.40}. Use text.')
    if len(caption) > MAX_CAPTION_CHARACTERS:
        raise UsageError(
            f"{where} has a caption of {len(caption):,} characters. Shorten it to "
            f"{MAX_CAPTION_CHARACTERS:,} or fewer."
        )
    return caption
