"""Matches file names across the spellings of macOS, Windows and Linux, and finds image folders."""

import posixpath
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product

from pipeline.data.images.decoding import IMAGE_SUFFIXES
from pipeline.io.storage import Location, access_errors

MOST_SPELLINGS = 32
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")

_JUNK_NAMES = ("thumbs.db", "desktop.ini", "__macosx", "dicomdir")
# Formats that we may be unable to decode. They are listed as rejects, not skipped silently.
_UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".jxl", ".svg")
_ENDINGS_OF_IDS = ("", ".jpg", ".jpeg", ".png", ".webp", ".dcm", ".dicom")


def normalise_path(name: str) -> str:
    """Returns the path with forward slashes, no redundant parts and Unicode form NFC."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def path_key(name: str) -> str:
    """Returns the normalised path with its extension in lower case, for comparing names."""
    stem, suffix = posixpath.splitext(normalise_path(name))
    return stem + suffix.lower()


def is_junk_file(path: str) -> bool:
    """True for hidden files and those that file managers leave behind.

    Examples are `._NAME.jpg`, `.DS_Store` and hidden folders of thumbnails.
    """
    return any(part.startswith(".") or part.lower() in _JUNK_NAMES for part in path.split("/"))


def is_image_name(name: str) -> bool:
    """True if the name has an image extension, even of a format that we cannot decode."""
    return name.lower().endswith(IMAGE_SUFFIXES + _UNREAD_IMAGE_SUFFIXES)


def is_tar_name(name: str) -> bool:
    """True if the name has the extension of a plain or gzipped tar."""
    return name.lower().endswith(TAR_SUFFIXES)


def candidate_paths(folder: Location, name: str) -> Iterator[Location]:
    """Yields the locations where a file of this name may be, the most likely first."""
    absolute = name.startswith("/") and folder.is_local
    for spelling in _spellings(name):
        if absolute:
            yield Location("/") / spelling
        yield folder / spelling


def find_file(folder: Location, name: str) -> Location | None:
    """Returns the file of this name, also in another Unicode form or extension case, or None."""
    try:
        return next((place for place in candidate_paths(folder, name) if place.is_file()), None)
    except (ValueError, OSError):  # no file can have that name
        if folder.is_local:
            return None
        raise


def _spellings(name: str) -> Iterator[str]:
    """Yields variants of a name with other separators, Unicode forms and extensions."""
    path = posixpath.normpath(name.replace("\\", "/"))
    yield path
    stem, suffix = posixpath.splitext(path)
    if is_image_name(path):
        suffixes = [suffix, suffix.lower(), suffix.upper()]
    else:  # a column of ids
        suffixes = [suffix + ending for ending in _ENDINGS_OF_IDS]
    forms = [
        dict.fromkeys([part, *(unicodedata.normalize(form, part) for form in ("NFC", "NFD"))])
        for part in stem.split("/")
    ]
    others = (
        "/".join(parts) + ending for ending, *parts in product(dict.fromkeys(suffixes), *forms)
    )
    yield from islice(others, 1, MOST_SPELLINGS)
    if "\\" in name:  # some archivers keep the backslashes in the file's name
        yield name


def image_folder(names: Sequence[str], places: Iterable[Location]) -> Location | None:
    """Returns the first of the places that holds any of about ten of the images, or None."""
    spread = names[:: max(1, len(names) // 10)]
    for place in places:
        with access_errors(place, "read"):
            if place.is_folder() and any(find_file(place, name) for name in spread):
                return place
    return None
