"""`virtex search`: finds the images that match a text, among files or stored embeddings."""

import heapq
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.images.decoding import IMAGE_SUFFIXES, BadImageError, dimensions
from pipeline.data.images.value_range import Scaling, ValueRange, choose_range, parse_value_range
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.data.shards.subset import Subset
from pipeline.errors import PipelineError, UsageError
from pipeline.inference.caption import require_writable_file
from pipeline.inference.captions import require_batch_size
from pipeline.inference.embedder import weights_checksum
from pipeline.inference.embedding_files import EmbeddingFile, Unreadable
from pipeline.inference.inputs import (
    Given,
    Input,
    ListedInputs,
    batch_outputs,
    inputs_from_subset,
    report_unreadable,
    sample_spans,
)
from pipeline.inference.matches_page import MOST_SHOWN, ShownMatch, matches_page
from pipeline.inference.matching import Matcher, load_matcher
from pipeline.inference.predictor import run_with_head
from pipeline.inference.queries import Query
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location, access_errors
from pipeline.runs.folder import RunFolder
from pipeline.train.world import World

_HEADER_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class _Match:
    """An image's score, and where the image or its embedding came from."""

    image: str
    score: float
    origin: Input | EmbeddingFile


def search(
    run_name: str,
    storage: Location,
    text: str,
    images: Sequence[Given],
    *,
    top: int,
    html: Location | None,
    batch_size: int,
    value_range: ValueRange | None,
) -> dict[str, Any]:
    """Returns the `top` images that match the text, best first, and writes their page to `html`."""
    if not isinstance(text, str):
        raise UsageError(f"The text to search for must be one string, not {text!r}.")
    if not images:
        raise UsageError(
            "There is nothing to search. After the text, name images, folders, or a file of "
            "`virtex embed --joint`."
        )
    require_batch_size(batch_size)
    if html:
        if not html.name.lower().endswith((".html", ".htm")):
            raise UsageError(f"--html {html} will be a web page. End its name with .html.")
        if top > MOST_SHOWN:
            raise UsageError(f"--html shows up to {MOST_SHOWN:,} matches. Lower --top.")
        require_writable_file(html)
    run = run_with_head(storage, run_name)
    matcher = load_matcher(run, World.single_process().device)
    holds_images = list(map(_holds_images, images))
    others = [each for each, found in zip(images, holds_images, strict=True) if not found]
    files = [_open_joint_file(Location.parse(str(each)), matcher, run) for each in others]
    query = matcher.query(text)
    inputs = ListedInputs(e for e, found in zip(images, holds_images, strict=True) if found)
    known = value_range or parse_value_range(matcher.data.value_range, "data.value_range")
    scaling = choose_range(known, sample_spans(inputs), "the input", "--value-range LOW HIGH")

    unreadable: Unreadable = []
    total = len(inputs) + sum(file.images for file in files)

    def scored() -> Iterator[_Match]:
        with progress_bar("Searching", total) as advance:
            for file in files:
                for matches in _score_file(file, matcher, query):
                    yield from matches
                    advance(len(matches))
            for matches, failed in _score_images(inputs, matcher, query, batch_size, scaling):
                yield from matches
                unreadable.extend(failed)
                advance(len(matches) + len(failed))

    best = heapq.nlargest(top, scored(), attrgetter("score"))
    if not best:
        raise UsageError("No image could be read, so none was searched. Replace them.")
    result = {
        "run": run.name,
        "text": text,
        "scoring": matcher.scoring,
        "images": total - len(unreadable),
        "matches": [{"image": match.image, "score": match.score} for match in best],
        "unreadable": unreadable,
        "unknown_words": list(query.unknown_words),
    }
    if html:
        page = matches_page(result, _with_pictures(best, storage, scaling))
        with access_errors(html, "write"):
            html.write_bytes(page.encode(errors="replace"))
        result["html"] = str(html)
    return result


def _holds_images(given: Given) -> bool:
    """False for a file that is neither named like an image nor starts like one."""
    if isinstance(given, Image.Image):
        return True
    place = Location.parse(given)
    with access_errors(place, "read"):
        if place.name.lower().endswith(IMAGE_SUFFIXES) or not place.is_file():
            return True
        with place.open() as content, suppress(BadImageError):
            return bool(dimensions(content.read(_HEADER_BYTES)))
    return False


def _open_joint_file(file: Location, matcher: Matcher, run: RunFolder) -> EmbeddingFile:
    """Opens embeddings in the run's joint space. Refuses any other file, with the remedy."""
    stored = EmbeddingFile.open(file)
    if not stored:
        problem = "is neither an image nor a complete file from `virtex embed`"
    elif stored.description.space != "joint":
        problem = (
            f"holds backbone features of {stored.description.backbone}, which cannot be compared "
            "with a text"
        )
    elif stored.description.weights != weights_checksum(matcher.model):
        made_by = stored.description.backbone
        problem = f'was made by a run "{made_by}" with other weights than "{run.name}" has'
    else:
        return stored
    if not matcher.has_joint_space:
        raise UsageError(
            f'{file} {problem}. Run "{run.name}" has no contrastive term, so `virtex embed '
            "--joint` cannot make a file for it. Search the images directly: virtex search "
            f"{run.name} TEXT FOLDER"
        )
    origin = stored.description.source if stored else {}
    images = "IMAGE_OR_FOLDER"
    if "dataset" in origin:
        images = shlex.join(["--data", origin["dataset"], "--split", origin["split"]])
    raise UsageError(
        f"{file} {problem}. Make the right file with: "
        f"virtex embed {run.name} {images} --joint --out joint.parquet"
    )


def _score_file(file: EmbeddingFile, matcher: Matcher, query: Query) -> Iterator[list[_Match]]:
    """Yields batches of a file's images with their cosine similarities to the text."""
    text = matcher.embed_texts([query])[0].cpu().numpy()
    for names, vectors in file.batches():
        yield list(map(partial(_Match, origin=file), names, (vectors @ text).tolist()))


def _score_images(
    inputs: Sequence[Input], matcher: Matcher, query: Query, batch_size: int, scaling: Scaling
) -> Iterator[tuple[list[_Match], Unreadable]]:
    """Yields each batch's scored images, and those that could not be read."""
    score, world = matcher.scorer([query]), World(matcher.device)
    for batch in batch_outputs(
        lambda pixels: score(*matcher.features(pixels)),
        *(inputs, batch_size, matcher.data, world, scaling),
    ):
        scores = zip(batch.positions, batch.rows.ravel().tolist(), strict=True)
        yield (
            [_Match(inputs[n].label, value, inputs[n]) for n, value in scores],
            [report_unreadable(inputs[n], reason) for n, reason in batch.unreadable.items()],
        )


def _with_pictures(best: list[_Match], storage: Location, scaling: Scaling) -> list[ShownMatch]:
    """Returns the matches for the page, each with its image if that can still be found."""
    files = {
        id(each.origin): each.origin for each in best if isinstance(each.origin, EmbeddingFile)
    }
    found = {
        key: _find_images(file, {each.image for each in best if each.origin is file}, storage)
        for key, file in files.items()
    }
    shown = []
    for match in best:
        if isinstance(match.origin, Input):
            shown.append(ShownMatch(match.image, match.score, match.origin, scaling))
        else:
            stored = match.origin.description.preprocessing["value_range"]
            image = found[id(match.origin)].get(match.image)
            own_range = parse_value_range(stored, "The file's value range")
            shown.append(ShownMatch(match.image, match.score, image, own_range))
    return shown


def _find_images(file: EmbeddingFile, names: set[str], storage: Location) -> dict[str, Input]:
    """Returns those of a file's named images that are still where they were embedded from."""
    origin, found = file.description.source, {}
    if "dataset" not in origin:
        for name in names:
            path = (
                name if "://" in name else os.path.join(origin["folder"], os.path.expanduser(name))
            )
            with suppress(PipelineError):
                found[name] = ListedInputs([path])[0]
        return found
    dataset = DatasetFolder(storage, origin["dataset"])
    split = dataset.splits().get(origin["split"])
    if split and split.checksums == origin["content"]:
        with suppress(PipelineError):
            subset = Subset.of(dataset, split).where(lambda row: row["source"] in names)
            found = {each.label: each for each in inputs_from_subset(subset, DataConfig())}
    return found
