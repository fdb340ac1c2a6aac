"""Reads classification datasets: ImageNet's class folders and iNaturalist's JSON files.

In ImageNet's layout, `train/` and `val/` each have one folder per class.
"""

from functools import partial

from pipeline.data.images.decoding import IMAGE_SUFFIXES
from pipeline.data.sources.coco import entries, file_names, read_json
from pipeline.data.sources.files import identity_of
from pipeline.data.sources.listing import FileSplit, Listing, Reject, Sample
from pipeline.data.sources.paths import image_folder, is_junk_file, normalise_path
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors


def has_class_folders(root: Location) -> bool:
    """True if the root has the folders `train/` and `val/`."""
    with access_errors(root, "read"):
        return (root / "train").is_folder() and (root / "val").is_folder()


def class_folder_splits(root: Location) -> list[FileSplit]:
    """Returns the training and validation splits of class folders, with training's classes."""
    if not has_class_folders(root):
        raise UsageError(
            f"{root} has no class folders: expected {root / 'train'}/CLASS/IMAGE and "
            f"{root / 'val'}/CLASS/IMAGE. Give the folder that holds train/ and val/."
        )
    with access_errors(root, "read"):
        files = {split: _file_sizes(root / split) for split in ("train", "val")}
    classes = _classes(root / "train", files["train"])
    if len(classes) < 2:
        raise UsageError(f"{root / 'train'} has one class. It needs two class folders or more.")
    if unknown := sorted(set(_classes(root / "val", files["val"])) - set(classes)):
        raise UsageError(
            f"{root / 'val'} has classes with no image in {root / 'train'}: "
            f"{shortened_list(unknown)}. Use the same folder names under train/ and val/."
        )
    return [
        FileSplit(
            split,
            root / split,
            fingerprint([classes, sizes]),
            partial(_class_folder_listing, root / split, list(sizes), classes),
        )
        for split, sizes in files.items()
    ]


def _file_sizes(folder: Location) -> dict[str, int]:
    """Returns the size of each file below the folder, without hidden and junk files."""
    return {path: size for path, size in folder.files().items() if not is_junk_file(path)}


def _class_of(path: str) -> str:
    """Returns an image's class, which is the first folder in its path."""
    return normalise_path(path.partition("/")[0])


def _is_labelled_image(path: str) -> bool:
    """True if the path names an image inside a class folder."""
    return "/" in path and path.lower().endswith(IMAGE_SUFFIXES)


def _classes(folder: Location, paths: dict[str, int]) -> tuple[str, ...]:
    """Returns the sorted names of the class folders with images, or raises if there are none."""
    if classes := {_class_of(path) for path in paths if _is_labelled_image(path)}:
        return tuple(sorted(classes))
    raise UsageError(
        f"{folder} has no images in class folders. Put each image in a folder named after its "
        "class; ImageNet's validation archive unpacks without them."
    )


def _class_folder_listing(folder: Location, paths: list[str], classes: tuple[str, ...]) -> Listing:
    """Lists the images in class folders as samples, and all other files as rejects."""
    samples, rejects = [], []
    for path in paths:
        if _is_labelled_image(path):
            samples.append(Sample(path, categories=(_class_of(path),)))
        else:
            why = "it is not named like an image" if "/" in path else "it is in no class folder"
            rejects.append(Reject(path, why))
    return Listing(folder, [*samples, *rejects], classes, needs_captions=False)


def inaturalist_splits(root: Location) -> list[FileSplit]:
    """Returns the training and validation splits of iNaturalist 2018, or of class folders."""
    with access_errors(root, "read"):
        for folder in (root, root / "annotations"):
            files = {split: folder / f"{split}2018.json" for split in ("train", "val")}
            if all(file.is_file() for file in files.values()):
                return _json_splits(root, files)
    if has_class_folders(root):
        return class_folder_splits(root)
    raise UsageError(
        f"{root} is not iNaturalist: expected train2018.json, val2018.json and train_val2018/ "
        "there, or train/ and val/ with class folders. Give the folder that holds them."
    )


def _json_splits(root: Location, files: dict[str, Location]) -> list[FileSplit]:
    """Returns the splits that iNaturalist's annotation files describe."""
    train = read_json(files["train"])
    # By id: the published names are anonymised.
    categories = entries(files["train"], train, "categories", "id")
    classes = tuple(dict.fromkeys(str(category["id"]) for category in categories))
    identity = identity_of(*files.values())
    splits = []
    for split, file in files.items():
        samples, rejects = _json_samples(
            file, train if split == "train" else read_json(file), classes
        )
        if not image_folder([sample.source for sample in samples], [root]):
            example = f'no image "{samples[0].source}"' if samples else "no labelled image"
            raise UsageError(f"{file}: {example} under {root}. Unpack the images there.")
        read = partial(Listing, root, [*samples, *rejects], classes, needs_captions=False)
        splits.append(FileSplit(split, file, f"{split} {identity}", read))
    return splits


def _json_samples(
    file: Location, content: object, classes: tuple[str, ...]
) -> tuple[list[Sample], list[Reject]]:
    """Returns the labelled samples and the rejects of one iNaturalist annotation file."""
    names = file_names(file, content)
    labels: dict[str, str] = {}
    for entry in entries(file, content, "annotations", "image_id", "category_id"):
        image, label = str(entry["image_id"]), str(entry["category_id"])
        if labels.setdefault(image, label) != label:
            raise UsageError(f"{file}: image {image} has two categories. Give it one.")
    if unknown := sorted(set(labels.values()) - set(classes)):
        raise UsageError(
            f"{file}: category {shortened_list(unknown)} is not in the training file's "
            '"categories". Add it there.'
        )
    samples = [Sample(name, (), (labels[key],)) for key, name in names.items() if key in labels]
    rejects = [Reject(name, "it has no label") for key, name in names.items() if key not in labels]
    rejects += [Reject(f"image id {k}", 'it is not in "images"') for k in labels if k not in names]
    return samples, rejects
