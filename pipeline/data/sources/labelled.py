"""The training and validation images of a classifier, from any source of labels."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.data.content import Checksums, Hasher, ImageFiles
from pipeline.data.image_set import ImageSet, Reject, Sample, too_many_rejected
from pipeline.data.sources.class_folders import LABEL_LAYOUTS
from pipeline.data.sources.readers import open_images
from pipeline.data.sources.split_names import SPLIT_WORDS, USUAL_SPLITS
from pipeline.data.sources.tables import is_table_name
from pipeline.errors import UsageError, count_with_noun, shortened_list
from pipeline.io.serialization import fingerprint
from pipeline.io.storage import Location, access_errors

log = logging.getLogger(__name__)

MOST_HELD_OUT = 10_000
"""A larger dataset holds out a smaller share, but still an image of each class."""

_GENERIC_WORDS = {"", "labels", "label", "metadata", "data", "annotations", "images", *SPLIT_WORDS}


def class_folder_splits(root: Location, use_test: bool = True) -> list[ImageSet]:
    """Returns the `train` and `val` splits of class folders, or of any other source of labels.

    No image is read. A test split stands in for a missing validation split. Without `use_test` it
    does not, and `train` alone is returned.
    """
    train, val, _ = _read_splits(root, use_test)
    if not val and use_test:
        raise UsageError(
            f"{root} has no labelled validation images: expected {root / 'val'}/CLASS/IMAGE. Put "
            "each in a folder named after its class; ImageNet's validation archive unpacks "
            "without them."
        )
    _require_classes(train.classes, val.samples() if val else (), root)
    return [train, val] if val else [train]


def dataset_name(root: Location) -> str:
    """Returns the name of a dataset's folder or table. A name like `labels.csv` is passed over."""
    own = root.name.rpartition(".")[0] if is_table_name(root.name) else root.name
    is_generic = set(re.split(r"[\W_]+", own.lower())) <= _GENERIC_WORDS
    return (root.parent.name or own) if is_generic else own


@dataclass(frozen=True)
class LabelledDataset:
    """Readable training and validation images, in an order that their bytes and labels decide."""

    train: ImageSet
    val: ImageSet
    classes: tuple[str, ...]
    held_out: bool
    """True if the user gave no validation set, so `val` was taken from the training images."""
    left_out: list[Reject]
    identity: str
    files: ImageFiles

    @staticmethod
    def read(
        root: Location, hasher: Hasher, *, keep_order: bool = False, use_test: bool = True
    ) -> LabelledDataset:
        """Reads the labels, and each image once. Raises UsageError if no classifier can train.

        With `keep_order`, given splits stay as they are listed, unreadable images included. Their
        names then count for the identity, and nothing is stored for each image.
        """
        given, scored, unlabelled = _read_splits(root, use_test)
        if keep_order and scored:
            _require_classes(given.classes, scored.samples(), root)
            identity = fingerprint([given.identity, scored.identity])
            images = ImageFiles.read(root, given.files(), scored.files(), hasher)
            return LabelledDataset(given, scored, given.classes, False, [], identity, images)
        files = [*given.files(), *(scored.files() if scored else ())]
        known = Checksums.read(root, files, hasher)
        faulty = [Reject(str(file), flaw) for file, flaw in known.flaws.items()]
        if too_many_rejected(len(faulty), len(files)) or len(faulty) == len(files):
            raise UsageError(
                f"{root}: {len(faulty):,} of {len(files):,} images are missing or cannot be read, "
                f'such as "{faulty[0].source}": {faulty[0].reason}. Fix or remove them.'
            )
        if left_out := [*faulty, *unlabelled]:
            log.warning(
                'Left out of %s: %s, such as "%s": %s. The run\'s left_out.csv lists them.',
                *(root, count_with_noun(len(left_out), "image")),
                *(left_out[0].source, left_out[0].reason),
            )
        train = _readable(given, known, root)
        val = scored and _readable(scored, known, root)
        classes = tuple(sorted({sample.label for sample in train.samples()}))
        _require_classes(classes, val.samples() if val else (), root)
        _warn_of_disputed_images(train.samples(), root)
        train, val = (train, val) if val else train.hold_out(MOST_HELD_OUT)
        if not val.samples():
            raise UsageError(
                f"{root} leaves no image to validate on. At least one class needs two different "
                "images. Add images, or add readable images under val/."
            )
        identity = fingerprint(
            [[(each.checksum[:24], each.label) for each in own.samples()] for own in (train, val)]
        )
        train, val = (
            ImageSet(name, root, f"{name} {identity}", own.entries, classes)
            for name, own in (("train", train), ("val", val))
        )
        images = ImageFiles.read(root, train.files(), val.files(), hasher, known)
        return LabelledDataset(train, val, classes, not scored, left_out, identity, images)


def _read_splits(root: Location, use_test: bool) -> tuple[ImageSet, ImageSet | None, list[Reject]]:
    """Returns the split to train on, the one to score on if any, and the images without labels."""
    splits = {each.name: each.read() for each in open_images([root], "labels")}
    labelled = {name: each for name, each in splits.items() if each.samples()}
    if "train" not in labelled:
        raise UsageError(f"{root} has no labelled training images. {LABEL_LAYOUTS}")
    if others := [name for name in labelled if name not in (*USUAL_SPLITS, "trainval")]:
        raise UsageError(f'{root} has the split "{others[0]}". Use train, val or test.')
    if "trainval" in labelled:
        log.warning("The split trainval of %s is not used, since it has a training split.", root)
    scored = labelled.get("val") or (labelled.get("test") if use_test else None)
    if scored and scored.name == "test":
        log.info("%s has no validation split, so its test split is used for validation.", root)
    elif "test" in labelled:
        log.info("The test split of %s is not used. `virtex predict` can run on it.", root)
    rejects = [  # a competition's test images have no labels
        replace(each, source=str(each.folder / each.source)) if each.folder else each
        for name, own in splits.items()
        if name != "test"
        for each in own.rejects()
    ]
    train = labelled["train"]
    return train, scored and replace(scored, name="val", classes=train.classes), rejects


def _readable(split: ImageSet, known: Checksums, root: Location) -> ImageSet:
    """Returns a split's readable images in the order of their checksums, named from the root."""
    with access_errors(root, "read"):
        folder = root if root.is_folder() else root.parent
    start, samples = f"{str(folder).rstrip('/')}/", []
    for sample in known.added_to(split).samples():
        if (file := sample.file) not in known.flaws:
            if (path := str(file)).startswith(start) or (file.is_local and folder.is_local):
                sample = replace(sample, source=path.removeprefix(start), folder=folder)
            samples.append(sample)
    return replace(split, entries=sorted(samples, key=lambda each: (each.checksum, each.label)))


def _require_classes(classes: Sequence[str], val: Sequence[Sample], root: Location) -> None:
    """Raises UsageError unless the training images have several classes, and all of `val`."""
    if len(classes) < 2:
        raise UsageError(
            f"{root} has training images of {shortened_list(classes) or 'no class'} only. It "
            "needs two classes or more."
        )
    if unknown := sorted({sample.label for sample in val} - set(classes)):
        raise UsageError(
            f"{root} has validation images of classes without training images: "
            f"{shortened_list(unknown)}. Use the same class names for training and validation."
        )
    spellings = defaultdict(list)
    for name in classes:
        spellings[name.casefold()].append(f'"{name}"')
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        log.warning(
            "These labels differ only in letter case, and are separate classes: %s.",
            shortened_list(alike),
        )


def _warn_of_disputed_images(samples: Sequence[Sample], root: Location) -> None:
    """Warns of images whose copies have different labels."""
    first: dict[str, Sample] = {}
    others = {s.checksum: s for s in samples if first.setdefault(s.checksum, s).label != s.label}
    for checksum in list(others)[:1]:
        log.warning(
            "Identical images with different labels in %s: %d, such as %s and %s.",
            *(root, len(others), first[checksum].file, others[checksum].file),
        )
