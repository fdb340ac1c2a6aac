"""The user's labelled images, checked and identified by their bytes, with a validation set."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.data.content import FILES_PER_JOB, Hasher, stamp_locations
from pipeline.data.images.decoding import BadImageError, dimensions
from pipeline.data.shards.filtering import ALWAYS_TOLERATED
from pipeline.data.shards.planner import ShardOptions
from pipeline.data.sources.files import read_image_file, read_in_order
from pipeline.data.sources.label_layouts import LabelledImage, find_labels
from pipeline.data.sources.listing import Reject
from pipeline.data.workload import Workload
from pipeline.errors import UsageError, count_with_noun, shortened_list
from pipeline.io.serialization import checksum, fingerprint
from pipeline.io.storage import Location

log = logging.getLogger(__name__)

HOLD_OUT_SHARE = 0.2
MOST_HELD_OUT = 10_000
"""A larger dataset holds out a smaller share, but still an image of each class."""

Hashed = tuple[str, LabelledImage]
"""An image with the checksum of its file."""


@dataclass(frozen=True)
class LabelledDataset:
    """Training and validation images, in an order that only their bytes and labels decide."""

    train: list[LabelledImage]
    val: list[LabelledImage]
    classes: tuple[str, ...]
    held_out: bool
    """True if the user gave no validation set, so `val` was taken from the training images."""
    left_out: list[Reject]
    identity: str

    @staticmethod
    def read(root: Location, hasher: Hasher) -> LabelledDataset:
        """Reads class folders or a table. Raises UsageError if they cannot train a classifier."""
        found = find_labels(root)
        scored = next((split for split in ("val", "test") if split in found.splits), "")
        if scored == "test":
            log.info("%s has no validation split, so its test split is used for validation.", root)
        elif "test" in found.splits:
            log.info("The test split of %s is not used. `virtex predict` can run on it.", root)
        train, bad_train = _hash_images(found.splits["train"], root, hasher)
        val, bad_val = _hash_images(found.splits.get(scored, []), root, hasher)
        faulty = [*found.missing, *bad_train, *bad_val]
        _require_few(faulty, len(train) + len(val), root)
        if left_out := [*faulty, *found.unlabelled]:
            log.warning(
                'Left out of %s: %s, such as "%s": %s. The run\'s left_out.csv lists them.',
                *(root, count_with_noun(len(left_out), "image")),
                *(left_out[0].source, left_out[0].reason),
            )
        classes = _classes(train, val, root)
        disputed = _disputed(train, root)
        if not scored:
            train, val = _hold_out(train, disputed)
        if not val:
            raise UsageError(
                f"{root} leaves no image to validate on. At least one class needs two different "
                "images. Add images, or add readable images under val/."
            )
        pairs = [[(digest, image.label) for digest, image in part] for part in (train, val)]
        train_images, val_images = ([image for _, image in part] for part in (train, val))
        return LabelledDataset(
            train_images, val_images, classes, not scored, left_out, fingerprint(pairs)
        )


def _hash_images(
    images: Sequence[LabelledImage], root: Location, hasher: Hasher
) -> tuple[list[Hashed], list[Reject]]:
    """Returns the images in the order of their checksums, and the files that are no image."""
    files = [image.file for image in images]

    def compute() -> list[tuple[str, str]]:
        starts = range(0, len(files), FILES_PER_JOB)
        jobs = ((start, files[start : start + FILES_PER_JOB]) for start in starts)
        suited = hasher.suited_to(Workload.of_images(files, decodes=False))
        parts = sorted(suited.map(_check_files, jobs, len(starts), root))
        return [each for _, part in parts for each in part]

    key = "labelled", checksum(ascii(list(map(str, files))).encode())
    checked = hasher.cached(key, lambda: stamp_locations(files), compute) if files else []
    hashed, rejects = [], []
    for image, (digest, flaw) in zip(images, checked, strict=True):
        if flaw:
            rejects.append(Reject(str(image.file), flaw))
        else:
            hashed.append((digest, image))
    return sorted(hashed, key=lambda each: (each[0], each[1].label)), rejects


def _check_files(job: tuple[int, Sequence[Location]]) -> tuple[int, list[tuple[str, str]]]:
    """Returns the job's start, and each file's checksum or else why its header cannot be read."""
    start, files = job

    def check(file: Location) -> tuple[str, str]:
        content = read_image_file(Location(file.base), file.relative)
        if isinstance(content, Reject):
            return "", content.reason
        try:
            dimensions(content)
        except BadImageError as error:
            return "", str(error)
        return checksum(content)[:24], ""

    return start, [checked for _, checked in read_in_order(files[0], check, files)]


def _require_few(faulty: Sequence[Reject], usable: int, root: Location) -> None:
    """Raises UsageError if more images are missing or unreadable than sharding would accept."""
    given = usable + len(faulty)
    if len(faulty) > (max(ALWAYS_TOLERATED, ShardOptions.max_rejected * given) if usable else 0):
        raise UsageError(
            f"{root}: {len(faulty):,} of {given:,} images are missing or cannot be read, such as "
            f'"{faulty[0].source}": {faulty[0].reason}. Fix or remove them.'
        )


def _classes(train: Sequence[Hashed], val: Sequence[Hashed], root: Location) -> tuple[str, ...]:
    """Returns the sorted classes of the training images, after checking the labels."""
    classes = sorted({image.label for _, image in train})
    if len(classes) < 2:
        raise UsageError(
            f"{root} has training images of {shortened_list(classes) or 'no class'} only. It "
            "needs two classes or more."
        )
    if unknown := sorted({image.label for _, image in val} - set(classes)):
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
    return tuple(classes)


def _disputed(images: Sequence[Hashed], root: Location) -> set[str]:
    """Returns the checksums that occur with several labels, and warns of them."""
    first: dict[str, LabelledImage] = {}
    others = {d: each for d, each in images if first.setdefault(d, each).label != each.label}
    for digest in list(others)[:1]:
        log.warning(
            "Identical images with different labels in %s: %d, such as %s and %s.",
            *(root, len(others), first[digest].file, others[digest].file),
        )
    return set(others)


def _hold_out(images: Sequence[Hashed], disputed: set[str]) -> tuple[list[Hashed], list[Hashed]]:
    """Splits images, which are sorted by checksum, into training and validation images.

    Each class gives the same share: its images with the lowest checksums. That is a random sample
    which keeps copies together, ignores names, and changes little when images are added.
    """
    by_class: dict[str, dict[str, None]] = defaultdict(dict)
    for digest, image in images:
        if digest not in disputed:
            by_class[image.label][digest] = None
    share, held = min(HOLD_OUT_SHARE, MOST_HELD_OUT / len(images)), set()
    for digests in map(list, by_class.values()):
        held.update(digests[: min(len(digests) - 1, max(1, round(share * len(digests))))])
    return [e for e in images if e[0] not in held], [e for e in images if e[0] in held]
