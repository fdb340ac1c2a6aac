"""Reads folders of images that hold their captions: in metadata files, or beside each image."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from pipeline.data.external_sort import ExternalSorter
from pipeline.data.image_set import Entry, ImageSet, Reject, Sample, Stream
from pipeline.data.sources.files import (
    identity_of,
    image_files,
    is_image_file,
    read_in_order,
    visible_files,
    without_repeats,
)
from pipeline.data.sources.label_rows import Locate
from pipeline.data.sources.paths import is_image_name, is_tar_name, normalise_path, path_key
from pipeline.data.sources.rows import Columns, RowSplit, caption_entries
from pipeline.data.sources.source import Source
from pipeline.data.sources.tables import TABLE_FLAGS, image_locator, splits_of_tables, table_rows
from pipeline.data.tokenizer import has_visible_text, normalise
from pipeline.errors import UsageError
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 1_000_000
JUDGED_CAPTIONS = 1000
"""How many caption files of a folder decide whether they hold boxes."""

_NUMBER = re.compile(r"-?\d*\.?\d+(e-?\d+)?", re.IGNORECASE)


def is_metadata(path: str) -> bool:
    """True if the path names a Hugging Face metadata file."""
    name = posixpath.basename(path).lower()
    return name in ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def read_metadata_folder(source: Source) -> list[ImageSet]:
    """Reads a Hugging Face image folder, with at most one metadata file in each of its folders."""
    root, files = source.place, sorted(filter(is_metadata, source.paths()))
    by_folder: dict[str, str] = {}
    for file in files:
        if (other := by_folder.setdefault(posixpath.dirname(file), file)) != file:
            raise UsageError(f"{root} has both {other} and {file}. Give one of them as the source.")
    if not files:
        return []
    source.uses(*TABLE_FLAGS)
    tables, sets = [root / file for file in files], []
    locators = {table: image_locator(source.at(table), RowSplit("")) for table in tables}
    content = identity_of(*tables)
    for split in splits_of_tables(source, tables):
        columns = replace(source.columns, split=split.column)
        identity = split.identity_in(fingerprint([files, content, columns.identity]))
        entries = Stream(partial(_metadata_entries, root, locators, source.columns, split))
        sets.append(ImageSet(split.name, root, identity, entries))
    return sets


def _metadata_entries(
    root: Location, locators: dict[Location, Locate], columns: Columns, split: RowSplit
) -> Iterator[Entry]:
    """Yields the entries of a split's rows. The first split has the images without a row."""
    mentions: ExternalSorter[tuple[str, bool]] = ExternalSorter()
    inside = f"{str(root).rstrip('/')}/"
    for table, locate in locators.items():
        for row in table_rows(table, columns):
            folder, name = locate(row.image_name())
            is_above = not f"{folder}/".startswith(inside)
            path = posixpath.join(str(folder), normalise_path(name) if is_above else name)
            if name and path.startswith(inside):
                folder, name = root, path.removeprefix(inside)
                mentions.add(stem_of(name), (name, True))
                mentions.add(normalise_path(name), (name, True))  # an id may hold a dot
            if not split.takes(row.split):
                continue
            if name:
                yield from split.checked(row).caption_entries(name, folder)
            else:
                where = f"{table.parent}/{row.where}".removeprefix(inside)
                yield Reject(where, row.no_image or "it names no image", folder=root)
    if not split.takes(None):
        return
    for path in image_files(root, without_repeats(root, visible_files(root))):
        mentions.add(stem_of(path), (path, False))
    for group in map(list, mentions.groups()):
        named = {path_key(name) for name, has_row in group if has_row}
        for path, has_row in group:
            if not has_row and named.isdisjoint([path_key(path), stem_of(path)]):
                yield Sample(path, folder=root)


def read_caption_files(source: Source) -> list[ImageSet]:
    """Reads a folder tree with a `.txt` or `.caption` file beside its images."""
    root, total, first = source.place, 0, list[Entry]()
    for entry in _paired_entries(root, for_identity=True):
        if isinstance(entry, Sample) and len(first) < JUDGED_CAPTIONS:
            first += [entry] if entry.captions or not first else []
        about = entry.captions if isinstance(entry, Sample) else entry.kind
        total += int(fingerprint([entry.source, about]), 16)
    refuse_boxes(root, first)
    entries = Stream(partial(_paired_entries, root))
    return [ImageSet("", root, fingerprint(total), entries)] if first else []


def refuse_boxes(origin: Location, entries: Iterable[Entry]) -> None:
    """Raises UsageError if most captions are coordinates, as YOLO, KITTI and DOTA write them."""
    captioned = [each for each in entries if isinstance(each, Sample) and each.captions]
    boxes = [each for each in captioned if _is_boxes(each.captions[0])]
    if 2 * len(boxes) > len(captioned):
        raise UsageError(
            f"{origin}: the text files hold boxes, not captions. That of {boxes[0].source} starts "
            f"with {boxes[0].captions[0][:40]!r}. To train a detector, use `virtex transfer "
            "detect`. To pretrain, give a table of captions."
        )


def _is_boxes(text: str) -> bool:
    """True if the text's last line has four or more numbers, and at most one word."""
    pieces = re.findall(r"[^\s,;]+", text.strip().rpartition("\n")[2])
    numbers = sum(bool(_NUMBER.fullmatch(piece)) for piece in pieces)
    return numbers >= max(4, len(pieces) - 1)


def is_text_name(path: str) -> bool:
    """True if the path ends in .txt or .caption, in any case."""
    return path.lower().endswith((".txt", ".caption"))


def is_txt_name(path: str) -> bool:
    """True if the path ends in .txt, in any case. Such a file is preferred to a .caption file."""
    return path.lower().endswith(".txt")


def stem_of(path: str) -> str:
    """Returns the part of the path that `a.b.jpg` shares with `a.b.txt` and `a.b.jpg.txt`."""
    stem, suffix = posixpath.splitext(normalise_path(path))
    if suffix[1:].isdecimal():  # a DICOM file that is named by its UID
        return stem + suffix
    return posixpath.splitext(stem)[0] if is_image_name(stem) and not is_image_name(path) else stem


def belongs_to(text: str, image: str) -> bool:
    """True if a caption file describes an image with the same stem.

    `a.jpg.txt` does not describe `a.png`.
    """
    named = posixpath.splitext(normalise_path(text))[0]
    return not is_image_name(named) or named.lower() == normalise_path(image).lower()


def text_entries(
    image: str,
    text: str,
    content: bytes,
    folder: Location | None = None,
    is_text: Callable[[str], object] = has_visible_text,
) -> list[Entry]:
    """Returns the entries for an image and the content of its caption file.

    The whole file is one caption, without the line break and blank lines at its end.
    """
    try:
        lines = content.decode("utf-8-sig").splitlines(keepends=True)
    except UnicodeDecodeError:
        return _without_caption(image, folder, f"{text} is not UTF-8 text; save it as UTF-8")
    while lines and lines[-1].isspace():
        lines.pop()
    caption = "".join(lines).rstrip("\r\n")
    return list(caption_entries(image, caption, text, folder, is_text=is_text))


def _without_caption(image: str, folder: Location | None, reason: str) -> list[Entry]:
    """Returns a reject for an unusable caption file, and the image without captions."""
    return [Reject(image, reason, "caption", folder=folder), Sample(image, folder=folder)]


def _paired_entries(root: Location, *, for_identity: bool = False) -> Iterator[Entry]:
    """Yields the entries of each group of files that share a stem.

    The identity counts invisible captions as text and an image without a caption file as a reject.
    It does not count unused .caption files.
    """
    by_stem: ExternalSorter[str] = ExternalSorter()
    has_tars = False
    for path in without_repeats(root, visible_files(root)):
        if is_text_name(path) or is_image_file(root, path):
            by_stem.add(stem_of(path), path)
        elif is_tar_name(path):
            has_tars = True
    if has_tars and not for_identity:
        log.warning("%s has images with caption files, so its tars are not read.", root)
    pair = partial(_pair_files, root, for_identity=for_identity)
    for _, entries in read_in_order(root, pair, map(sorted, by_stem.groups())):
        yield from entries


def _pair_files(root: Location, paths: list[str], *, for_identity: bool) -> list[Entry]:
    """Pairs the images and caption files of one stem, and returns their entries."""
    images, texts = [p for p in paths if not is_text_name(p)], list(filter(is_text_name, paths))
    is_text = normalise if for_identity else has_visible_text
    entries: list[Entry] = []
    unused = dict.fromkeys(texts, "there is no image beside it")
    used = set()
    for image in images:
        own = [text for text in texts if belongs_to(text, image)]
        unused |= dict.fromkeys(own, "the .txt file beside it is used instead")
        for text in list(filter(is_txt_name, own)) or own:
            entries += _read_text(root, image, text, is_text)
            used.add(text)
        if not own:
            entries.append(Reject(image, "") if for_identity else Sample(image, folder=root))
    return entries + [
        Reject(text, reason, "caption", folder=root)
        for text, reason in unused.items()
        if text not in used and (is_txt_name(text) or not for_identity)
    ]


def _read_text(
    root: Location, image: str, text: str, is_text: Callable[[str], object]
) -> list[Entry]:
    """Reads one caption file, and returns the entries for its image."""
    file = root / text
    try:
        if root.is_local and file.size() > MAX_TEXT_BYTES:
            return _without_caption(
                image, root, f"{text} is past the limit of {MAX_TEXT_BYTES:,} bytes"
            )
        return text_entries(image, text, file.read_bytes(), root, is_text)
    except OSError as error:
        if not root.is_local:  # an outage is not the file's fault
            raise
        return _without_caption(image, root, f"{text} cannot be read: {error.strerror}")
