"""The one rule for which split a folder's name, a file's name or a table's cell stands for."""

import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from pipeline.errors import UsageError, shortened_list
from pipeline.io.storage import Location, is_plain_name

log = logging.getLogger(__name__)

MOST_SPLITS = 20
USUAL_SPLITS = ("train", "val", "test")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "restval"), "train"),  # restval is Karpathy's
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IN_PATHS = SPLIT_WORDS | {"trainval": "trainval", "eval": "test", "evaluation": "test"}
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=set\b)")
_HUB_FILE = re.compile(r"(?:.*/)?(\w+)-\d{5}-of-\d{5}[^/]*")


def split_named(value: object) -> str:
    """Returns the split that a cell or `--split` names, or "" if it cannot be a split's name."""
    text = str(value) if isinstance(value, str | int) else ""
    text = unicodedata.normalize("NFKC", text).strip().rstrip(".").lower()
    return SPLIT_WORDS.get(text, text) if is_plain_name(text) else ""


@lru_cache(maxsize=4096)
def split_in_path(path: str) -> str:
    """Returns the split that a path names last, as in `seg_train/` or `TestSet.csv`, or ""."""
    text = re.sub(r"train[-_ ]val\w*", "trainval", _WORD_BREAK.sub(" ", path).lower())
    words = reversed(re.split(r"[\W\d_]", text))
    return next((_IN_PATHS[word] for word in words if word in _IN_PATHS), "")


def splits_of_files(paths: Sequence[str]) -> list[str]:
    """Returns the split of each of a dataset's files; "" for all if their names give none.

    A file without a split's word is training data. A lone `test.csv` need not mean a split, unless
    it is named as on the Hugging Face hub. There `extra-00000-of-00001` is a split of its own.
    """
    on_hub = [split_named(match[1]) if (match := _HUB_FILE.fullmatch(p)) else "" for p in paths]
    if set(on_hub).isdisjoint(USUAL_SPLITS):
        if len(paths) == 1:
            return [""]
        on_hub = [""] * len(paths)
    names = [own or split_in_path(path) for own, path in zip(on_hub, paths, strict=True)]
    return [name or "train" for name in _without_lone_trainval(names)] if any(names) else names


def splits_of_folders(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each of these folders of images that is named after one.

    A name with more words counts only if most folders are named after different splits, since
    "train station" may be a class.
    """
    splits = _without_lone_trainval(list(map(split_in_path, names)))
    worded = {name: split for name, split in zip(names, splits, strict=True) if split}
    own = list(worded.values())
    if "train" in own and 2 * len(own) > len(names) and len(set(own)) == len(own):
        return worded
    return {name: SPLIT_WORDS[name.lower()] for name in names if name.lower() in SPLIT_WORDS}


def splits_in_column(
    cells: Iterable[object], file: Location, column: str, *, is_given: bool
) -> list[str]:
    """Returns the splits that a table's split column names, `train` first, and "" for other cells.

    A column that the user has not given counts only if it has one of the usual splits.
    """
    names: set[str] = set()
    has_others = False
    for name in map(split_named, cells):
        has_others |= not name
        if name and name not in names:
            names.add(name)
            if len(names) > MOST_SPLITS:
                break
    if not is_given and names.isdisjoint(USUAL_SPLITS):
        if names:
            log.warning(
                '%s: the column "%s" is not read as the split, because it never says train, val '
                "or test.",
                *(file, column),
            )
        return []
    if len(names) > MOST_SPLITS:
        raise UsageError(
            f'{file}: the column "{column}" has over {MOST_SPLITS} values, such as '
            f"{shortened_list(sorted(names), 3)}. Point --split-column at the column that says "
            "train, val or test, or rename this one."
        )
    if not names:
        raise UsageError(
            f'{file}: no row names a split in the column "{column}". Fill it with train, val or '
            "test."
        )
    ordered = sorted(names, key=lambda name: (name != "train", name != "val", name))
    return [*ordered, ""] if has_others else ordered


def _without_lone_trainval(names: list[str]) -> list[str]:
    """Returns the splits with `trainval` as `train`, unless one of its two parts is there too."""
    if "train" in names or "val" in names:
        return names
    return ["train" if name == "trainval" else name for name in names]
