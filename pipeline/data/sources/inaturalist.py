"""iNaturalist 2018: `train2018.json` and `val2018.json`, beside `train_val2018/`."""

from functools import partial

from pipeline.data.sources.class_folders import class_folder_splits, has_class_folders
from pipeline.data.sources.coco_json import entries, file_names, read_json
from pipeline.data.sources.files import identity_of
from pipeline.data.sources.image_folder import image_folder
from pipeline.data.sources.listing import FileSplit, Listing, Reject, Sample
from pipeline.errors import UsageError, first_few
from pipeline.storage import Location, explained_access


def inaturalist_splits(root: Location) -> list[FileSplit]:
    """Training, then validation. Class folders serve too."""
    with explained_access(root, "read"):
        for folder in (root, root / "annotations"):
            files = {split: folder / f"{split}2018.json" for split in ("train", "val")}
            if all(file.is_file() for file in files.values()):
                return _from_json(root, files)
    if has_class_folders(root):
        return class_folder_splits(root)
    raise UsageError(
        f"{root} is not iNaturalist: expected train2018.json, val2018.json and train_val2018/ "
        "there, or train/ and val/ with class folders. Give the folder that holds them."
    )


def _from_json(root: Location, files: dict[str, Location]) -> list[FileSplit]:
    train = read_json(files["train"])
    # By id: the published names are anonymised.
    categories = entries(files["train"], train, "categories", "id")
    classes = tuple(dict.fromkeys(str(category["id"]) for category in categories))
    identity = identity_of(*files.values())
    splits = []
    for split, file in files.items():
        samples, rejects = _samples(file, train if split == "train" else read_json(file), classes)
        if not image_folder([sample.source for sample in samples], [root]):
            example = f'no image "{samples[0].source}"' if samples else "no labelled image"
            raise UsageError(f"{file}: {example} under {root}. Unpack the images there.")
        read = partial(Listing, root, [*samples, *rejects], classes, needs_captions=False)
        splits.append(FileSplit(split, file, f"{split} {identity}", read))
    return splits


def _samples(
    file: Location, content: object, classes: tuple[str, ...]
) -> tuple[list[Sample], list[Reject]]:
    names = file_names(file, content)
    labels: dict[str, str] = {}
    for entry in entries(file, content, "annotations", "image_id", "category_id"):
        image, label = str(entry["image_id"]), str(entry["category_id"])
        if labels.setdefault(image, label) != label:
            raise UsageError(f"{file}: image {image} has two categories. Give it one.")
    if unknown := sorted(set(labels.values()) - set(classes)):
        raise UsageError(
            f'{file}: category {first_few(unknown)} is not in the training file\'s "categories". '
            "Add it there."
        )
    samples = [Sample(name, (), (labels[key],)) for key, name in names.items() if key in labels]
    rejects = [Reject(name, "it has no label") for key, name in names.items() if key not in labels]
    rejects += [Reject(f"image id {k}", 'it is not in "images"') for k in labels if k not in names]
    return samples, rejects
