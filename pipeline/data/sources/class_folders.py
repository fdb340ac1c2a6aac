"""Labelled images in ImageNet's layout: `train/` and `val/`, with a folder per class in each."""

from functools import partial

from pipeline.data.images import IMAGE_SUFFIXES
from pipeline.data.sources.listing import FileSplit, Listing, Reject, Sample
from pipeline.data.sources.names import is_litter, tidy
from pipeline.digests import fingerprint
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location, explained_access


def has_class_folders(root: Location) -> bool:
    with explained_access(root, "read"):
        return (root / "train").is_folder() and (root / "val").is_folder()


def class_folder_splits(root: Location) -> list[FileSplit]:
    """Training, then validation. Both have the classes of training."""
    if not has_class_folders(root):
        raise UsageError(
            f"{root} has no class folders: expected {root / 'train'}/CLASS/IMAGE and "
            f"{root / 'val'}/CLASS/IMAGE. Give the folder that holds train/ and val/."
        )
    with explained_access(root, "read"):
        files = {split: _visible_files(root / split) for split in ("train", "val")}
    classes = _classes(root / "train", files["train"])
    if len(classes) < 2:
        raise UsageError(f"{root / 'train'} has one class. Give it two class folders or more.")
    if unknown := sorted(set(_classes(root / "val", files["val"])) - set(classes)):
        raise UsageError(
            f"{root / 'val'} has classes with no image in {root / 'train'}: {first_few(unknown)}. "
            "Give the folders the same names in both."
        )
    return [
        FileSplit(
            split,
            root / split,
            fingerprint([classes, sizes]),
            partial(_listing, root / split, list(sizes), classes),
        )
        for split, sizes in files.items()
    ]


def _visible_files(folder: Location) -> dict[str, int]:
    return {path: size for path, size in folder.files().items() if not is_litter(path)}


def _class_of(path: str) -> str:
    return tidy(path.partition("/")[0])


def _is_labelled_image(path: str) -> bool:
    return "/" in path and path.lower().endswith(IMAGE_SUFFIXES)


def _classes(folder: Location, paths: dict[str, int]) -> tuple[str, ...]:
    if classes := {_class_of(path) for path in paths if _is_labelled_image(path)}:
        return tuple(sorted(classes))
    raise UsageError(
        f"{folder} has no images in class folders. Put each image in a folder named after its "
        "class; ImageNet's validation archive unpacks without them."
    )


def _listing(folder: Location, paths: list[str], classes: tuple[str, ...]) -> Listing:
    samples, rejects = [], []
    for path in paths:
        if _is_labelled_image(path):
            samples.append(Sample(path, categories=(_class_of(path),)))
        else:
            why = "it is not named like an image" if "/" in path else "it is in no class folder"
            rejects.append(Reject(path, why))
    return Listing(folder, [*samples, *rejects], classes, needs_captions=False)
