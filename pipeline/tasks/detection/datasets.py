"""The datasets of the detection tasks: COCO, LVIS, VOC, and the exports of labelling tools."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile
from typing import Any

from pipeline.data.content import Checksums, Hasher
from pipeline.data.image_set import ImageSet, Sample, Thing
from pipeline.data.sources import voc
from pipeline.data.sources.box_checks import require_plausible_boxes
from pipeline.data.sources.coco import id_value
from pipeline.data.sources.coco_boxes import read_instances, read_lvis_split
from pipeline.data.sources.paths import find_file, path_key
from pipeline.data.sources.readers import open_images
from pipeline.errors import UsageError, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

MOST_HELD_OUT = 1000


@dataclass(frozen=True)
class Dataset:
    """A detection dataset: its class names, and its training and evaluation splits."""

    classes: tuple[str, ...]
    train: ImageSet
    val: ImageSet
    left_out: Mapping[str, int]
    """What the training files hold and training does not use, counted by the reason."""
    identity: str
    """A fingerprint of the annotation files."""
    frequencies: tuple[str, ...] = ()
    """LVIS: `r`, `c` or `f` for each class."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the result."""
    category_ids: tuple[int | str, ...] = ()
    """Each class's id in the annotation files. VOC's classes are numbered from 1."""
    masks: bool | None = None
    """Whether masks are trained and scored, if the data decides that and not the task."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the files were read."""
    checksums: Checksums | None = None
    """Those of the images, if they were needed to keep the splits apart."""


def read_coco(root: Location, hasher: Hasher) -> Dataset:
    """Reads the train2017 and val2017 instances of a COCO root."""
    files = [root / f"annotations/instances_{split}2017.json" for split in ("train", "val")]
    with access_errors(root, "read"):
        missing = [str(file) for file in files if not file.is_file()]
    if missing:
        raise UsageError(
            f"{root} is not COCO 2017: there is no {' and no '.join(missing)}. Give the folder "
            "that holds annotations/, train2017/ and val2017/."
        )
    train = read_instances("train", files[0], root / "train2017")
    return _with_masks(train, read_instances("val", files[1], root / "val2017"))


def read_lvis(root: Location, hasher: Hasher) -> Dataset:
    """Reads the newest version of LVIS in a COCO root."""
    version, files = _newest_lvis(root)
    train, _ = read_lvis_split("train", files[0], root)
    val, frequencies = read_lvis_split("val", files[1], root)
    about = {"lvis_version": version}
    return replace(_with_masks(train, val), frequencies=frequencies, about=about)


def read_voc(root: Location, hasher: Hasher) -> Dataset:
    """Reads trainval of 2007, and of 2012 if present, for training, and 2007's test set."""
    years = [voc.require_voc2007(root)]
    if later := voc.find_year(years[0].parent, 2012):
        years.append(later)
    *trainvals, test = voc.read_splits(
        [*((year, "trainval") for year in years), (years[0], "test")]
    )
    for each in (*trainvals, test):
        require_plausible_boxes(each, "corners")
    train, left_out = _select_trainable(_join(root, trainvals), masks=False)
    return Dataset(
        test.classes,
        train,
        test,
        left_out,
        fingerprint([each.identity for each in (*trainvals, test)]),
        about={"trained_on": [year.name for year in years]},
        category_ids=tuple(range(1, len(test.classes) + 1)),
    )


def read_own(root: Location, hasher: Hasher) -> Dataset:
    """Reads a labelling tool's export. Without a validation split, some images are held out.

    A validation image with the bytes of a training image is not scored.
    """
    parts = [part for part in open_images([root], "boxes") if part.samples()]
    with access_errors(root, "read"):
        root = root if root.is_folder() else root.parent
    training, scoring = _choose_parts(root, parts)
    classes, ids, used = _merge_classes([*training, *scoring])
    notes = list(dict.fromkeys(note for part in used for note in part.notes))
    train = _join(root, used[: len(training)])
    val = _join(root, used[len(training) :]) if scoring else replace(train, entries=[])
    if train.name != "train":  # such a list may hold the validation images too
        scored = set(val.files())
        train = replace(train, entries=[s for s in train.samples() if s.file not in scored])
    known = Checksums.read(root, [*train.files(), *val.files()], hasher)
    seen = {known.by_file[file] for file in train.files()} - {""}
    unseen = [each for each in val.samples() if known.by_file[each.file] not in seen]
    if copies := len(val.samples()) - len(unseen):
        notes.append(
            f"{copies:,} of the {len(val.samples()):,} validation images of {root} are also "
            "training images, and are not scored."
        )
    files = {*train.files(), *val.files()}
    if unseen:
        val = replace(val, entries=unseen)
    else:
        (train, val), scoring = _hold_out(root, known.added_to(train)), []
        notes.append(
            f"{root} has no validation images of its own, so {len(val.samples()):,} of its images "
            "are held out. The run's validation.csv lists them."
        )
    trained_on, scored_on = _paths(root, training), _paths(root, scoring)
    if unused := _paths(root, [part for part in parts if not files.issuperset(part.files())]):
        notes.append(
            f"Training on {', '.join(trained_on)} and scoring on "
            f"{', '.join(scored_on) or 'a hold-out'}. The other images of "
            f"{shortened_list(unused)} are not used."
        )

    train, left_out = _select_trainable(train, masks=False)
    things = [thing for sample in train.samples() for thing in sample.boxes.things]
    masked = sum(thing.mask is not None for thing in things)
    if 0 < masked < len(things):
        notes.append(
            f"Only {masked:,} of the {len(things):,} training objects have a mask. All objects "
            "are used for the boxes. Only the objects with a mask are used to train and score "
            "the masks."
        )
    trained = {thing.label for thing in things}
    if untrained := [name for label, name in enumerate(classes) if label not in trained]:
        notes.append(f"No training image has {shortened_list(untrained)}, so their AP will be 0.")
    if all(t.crowd or t.difficult for sample in val.samples() for t in sample.boxes.things):
        raise UsageError(
            f"{val.origin} has no object to score on. Label its images, or remove it to score on "
            "a hold-out."
        )
    return Dataset(
        classes,
        train,
        val,
        left_out,
        fingerprint([[part.identity for part in each] for each in (training, scoring)]),
        about={
            "trained_on": trained_on,
            "scored_on": scored_on,
            "held_out": not scoring,
            "eval_images_also_in_training": copies,
        },
        category_ids=ids,
        masks=masked > 0,
        notes=tuple(notes),
        checksums=known,
    )


def require_images(*splits: ImageSet) -> None:
    """Raises UsageError if an image file of these splits is missing.

    Each folder is listed once, since a request for each of 100,000 images would take long.
    """
    present: dict[Location, set[str]] = {}
    for split in splits:
        wanted = defaultdict(list)
        for file in split.files():
            wanted[file.parent].append(file.name)
        for folder, names in wanted.items():
            if folder not in present:
                with access_errors(folder, "read"):
                    present[folder] = set(map(path_key, folder.names()))
            unlisted = (name for name in names if path_key(name) not in present[folder])
            if missing := list(dropwhile(partial(_exists_under_other_spelling, folder), unlisted)):
                raise UsageError(
                    f"{folder} lacks {len(missing):,} of the {len(names):,} images that "
                    f"{split.origin} expects there: {shortened_list(missing, 3)}. Unpack the "
                    "images into that folder, or take them out of the annotations."
                )


def _exists_under_other_spelling(folder: Location, name: str) -> bool:
    """True if the file exists with its path in another Unicode form or case of the extension."""
    return bool(find_file(Location(folder.base), (folder / name).relative))


def _newest_lvis(root: Location) -> tuple[str, list[Location]]:
    """Returns the newest LVIS version that has both splits, and its two files."""
    found: dict[tuple[str, str], Location] = {}
    with access_errors(root, "read"):
        for folder in (root / "annotations", root):
            for name in folder.names():
                if match := re.fullmatch(r"lvis_(.+)_(train|val)\.json", name):
                    found[match[1], match[2]] = folder / name
    whole = [version for version, split in found if split == "train" and (version, "val") in found]
    if not whole:
        only = (
            f" It has only {shortened_list(file.name for file in found.values())}." if found else ""
        )
        raise UsageError(
            f"{root} is not LVIS: expected lvis_v1_train.json and lvis_v1_val.json (or both of "
            f"v0.5) there or in {root / 'annotations'}.{only} Put them beside COCO's train2017/ "
            "and val2017/."
        )
    return max(whole), [found[max(whole), split] for split in ("train", "val")]


def _with_masks(train: ImageSet, val: ImageSet) -> Dataset:
    """Returns the dataset of two splits of COCO or LVIS, which must have the same categories."""
    first, second = (set(zip(each.class_ids, each.classes, strict=True)) for each in (train, val))
    if differing := sorted(first ^ second):
        raise UsageError(
            f"{train.origin} and {val.origin} differ in their categories: "
            f"{shortened_list((f'{key} {name}' for key, name in differing), 4)}. List the same "
            "categories in both files."
        )
    usable, left_out = _select_trainable(train, masks=True)
    uses, named = Counter(val.classes), zip(val.class_ids, val.classes, strict=True)
    classes = tuple(name if uses[name] == 1 else f"{name} {key}" for key, name in named)
    identity, ids = fingerprint([train.identity, val.identity]), tuple(map(id_value, val.class_ids))
    return Dataset(classes, usable, val, left_out, identity, category_ids=ids)


def _select_trainable(split: ImageSet, *, masks: bool) -> tuple[ImageSet, dict[str, int]]:
    """Returns the split with only what can be trained on, and counts of the rest by reason."""
    left_out: Counter[str] = Counter()
    samples = []
    for sample in split.samples():
        boxes = sample.boxes
        flaws = [_reason_to_skip(thing, boxes.size, masks) for thing in boxes.things]
        left_out.update(flaw for flaw in flaws if flaw)
        if things := [thing for thing, flaw in zip(boxes.things, flaws, strict=True) if not flaw]:
            samples.append(sample.with_things(things))
        else:
            left_out["images_without_objects"] += 1
    if not samples:
        counts = "".join(f"; {why.replace('_', ' ')}: {n}" for why, n in left_out.items())
        raise UsageError(
            f"{split.origin} has nothing to train on{counts}. It needs an object with a box"
            f"{' and a segmentation' if masks else ''}."
        )
    return replace(split, entries=samples), dict(sorted(left_out.items()))


def _reason_to_skip(thing: Thing, size: tuple[int, int] | None, masks: bool) -> str | None:
    """Returns why an object cannot be trained on, or None if it can."""
    if thing.crowd:
        return "crowd_regions"
    left, top, width, height = thing.box
    right, bottom = left + width, top + height
    if size:
        right, bottom = min(right, size[0]), min(bottom, size[1])
    if right <= max(left, 0) or bottom <= max(top, 0):
        return "degenerate_boxes"
    return "objects_without_a_mask" if masks and thing.mask is None else None


def _choose_parts(
    root: Location, parts: Sequence[ImageSet]
) -> tuple[list[ImageSet], list[ImageSet]]:
    """Returns the parts to train on, and those to score on, which may be none."""
    by_split = defaultdict(list)
    for part in parts:
        by_split[part.name].append(part)
    scoring = by_split["val"] or by_split["test"]
    order = ("train", "trainval", "") if by_split["val"] else ("trainval", "train", "")
    for split in order:
        if by_split[split]:
            return by_split[split], scoring
    others = shortened_list(_paths(root, parts)) or "empty ones"
    raise UsageError(
        f"{root} has no training split, only {others}. Give the folder that holds all splits, or "
        'put "train" into the name of one.'
    )


def _merge_classes(
    parts: Sequence[ImageSet],
) -> tuple[tuple[str, ...], tuple[int | str, ...], list[ImageSet]]:
    """Returns the classes that have an object, their ids, and the parts with those classes.

    Classes are matched by name, as ids may differ between files; the last file's id is kept. VOC's
    names are matched in any letter case. Roboflow's parent category has no object.
    """
    used = [sorted({t.label for s in part.samples() for t in s.boxes.things}) for part in parts]
    ambiguous = {
        name
        for part, labels in zip(parts, used, strict=True)
        for name, count in Counter(part.classes[label] for label in labels).items()
        if count > 1
    }
    spelling: dict[str, str] = {}

    def class_names(part: ImageSet) -> list[str]:
        if not part.class_ids:
            return [spelling.setdefault(name.lower(), name) for name in part.classes]
        named = zip(part.class_ids, part.classes, strict=True)
        return [f"{name} {key}" if name in ambiguous else name for key, name in named]

    names, keys = list(map(class_names, parts)), dict[str, str]()
    for part, own, labels in zip(parts, names, used, strict=True):
        keys |= {own[label]: part.class_ids[label] if part.class_ids else "" for label in labels}
    classes = tuple(sorted(keys, key=lambda name: (len(keys[name]), keys[name], name)))
    ids = tuple(id_value(keys[name]) if keys[name] else n for n, name in enumerate(classes, 1))
    return classes, ids, [p.relabelled(own, classes) for p, own in zip(parts, names, strict=True)]


def _join(root: Location, parts: Sequence[ImageSet]) -> ImageSet:
    """Joins parts that have the same classes, or raises UsageError if two describe one image."""
    first: dict[Location, ImageSet] = {}
    for part in parts:
        for file in part.files():
            if (other := first.setdefault(file, part)) is not part:
                raise UsageError(
                    f"{' and '.join(_paths(root, [other, part]))} both annotate {file}. Move one "
                    f'of them out of {root}, or put "train" and "val" into their names.'
                )
    return replace(parts[0], entries=[sample for part in parts for sample in part.samples()])


def _paths(root: Location, parts: Sequence[ImageSet]) -> list[str]:
    """Returns the path below the root of each part's file, list or folder."""
    top = str(root).rstrip("/")
    return [str(part.origin).removeprefix(top).lstrip("/") or "." for part in parts]


def _hold_out(root: Location, images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Divides hashed images into those to train on and to score on, by their objects' classes."""

    def with_categories(sample: Sample) -> Sample:
        labels = {thing.label for thing in sample.boxes.things if not thing.crowd}
        return replace(sample, categories=tuple(images.classes[label] for label in sorted(labels)))

    samples = list(map(with_categories, images.samples()))
    train, val = replace(images, entries=samples).hold_out(MOST_HELD_OUT)
    if any(sample.categories for sample in samples) and not val.samples():
        raise UsageError(
            f"{root} has no validation images of its own, and too few labelled images to hold one "
            "out. Label at least two different images of each class."
        )
    return train, val
