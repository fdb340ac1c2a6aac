"""`ImageSet`: the images of one split, with whatever they have: captions, labels and boxes.

Every source of images is read into this form, and every command starts from it.
"""

from __future__ import annotations

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

import numpy as np

from pipeline.data.images.decoding import BadImageError, require_file_size
from pipeline.data.sources.paths import candidate_paths
from pipeline.errors import without_secrets
from pipeline.io.storage import Location

if TYPE_CHECKING:
    from PIL import Image

    from pipeline.data.sources.tars import Tar

log = logging.getLogger(__name__)

HOLD_OUT_SHARE = 0.2
MAX_REJECTED = 0.05
ALWAYS_TOLERATED = 20

Filter = Literal["caption_length", "image_side", "duplicates", "validation"]
Mask = list[np.ndarray] | dict[str, Any]
"""Polygons, each x, y, x, y, ..., or COCO's compressed run lengths."""
Frame = Literal["stored", "upright", "stretched", "fractions"]
"""How an image with an EXIF rotation and its annotations are brought together.

`stored`: the image is used as it is stored, unless the annotated size is that of the upright one.
`upright`: the upright image is used, and annotations that have the stored size are turned with it.
`stretched`: as `upright`, but those annotations were drawn upright and scaled to the stored size.
`fractions`: the upright image is used, and the annotations are fractions of its sides.
"""

_ROBOFLOW_COPY = re.compile(r"(.*)\.rf\.\w+\.\w+")


@dataclass(frozen=True, slots=True)
class Thing:
    """One annotated object in an image."""

    label: int
    """The position of its class in the `classes` of its image set."""
    box: tuple[float, float, float, float]
    """Left, top, width and height, in pixels from 0."""
    mask: Mask | None = None
    area: float = 0.0
    crowd: bool = False
    """COCO: a region of many objects, which is neither trained on nor scored."""
    difficult: bool = False
    """VOC: trained on, and ignored in scoring."""

    @staticmethod
    def of_polygons(label: int, polygons: list[np.ndarray]) -> Thing:
        """Returns the object with this mask, and the box around it."""
        points = np.concatenate(polygons).reshape(-1, 2)
        (left, top), (width, height) = points.min(0).tolist(), np.ptp(points, axis=0).tolist()
        return Thing(label, (left, top, width, height), polygons)

    def turned(self, degrees: float) -> Thing:
        """Returns the object with the upright box around its box, turned about its centre."""
        if not degrees:
            return self
        left, top, width, height = self.box
        cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
        wide, high = width * cos + height * sin, width * sin + height * cos
        return replace(self, box=(left + (width - wide) / 2, top + (height - high) / 2, wide, high))

    @property
    def outline(self) -> list[np.ndarray]:
        """The box as a polygon."""
        left, top, width, height = self.box
        right, bottom = left + width, top + height
        return [np.array([left, top, right, top, right, bottom, left, bottom], dtype=np.float64)]


@dataclass(frozen=True, slots=True)
class Boxes:
    """The annotated objects of an image."""

    things: tuple[Thing, ...] = ()
    size: tuple[int, int] | None = None
    """The image's width and height, where the annotations give them."""
    absent: tuple[int, ...] = ()
    """LVIS: the classes known not to be in the image."""
    partly_labelled: tuple[int, ...] = ()
    """LVIS: the classes of which only some objects are annotated."""
    seen_as: tuple[int, int] | None = None
    """VOC: the annotated size. It is often wrong, so it is used only to detect a rotation."""
    frame: Frame = "stored"


NO_BOXES = Boxes()


@dataclass(frozen=True, slots=True)
class Sample:
    """An image with whatever its source says about it."""

    source: str
    """The image's name as the source gives it."""
    captions: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    image_id: int | str | None = None
    """The id in the source's annotations, so that results can be scored against them."""
    folder: Location | None = None
    """The folder that `source` starts from, if the image is a file."""
    boxes: Boxes = NO_BOXES
    checksum: str = ""
    """The SHA-256 of the file, once it has been hashed."""
    shown_as: str = ""
    """The path as the user wrote it, if that differs from `source`."""
    load: Callable[[], bytes | Image.Image] | None = None
    """Reads an image that is not a file of its own."""

    def __reduce__(self) -> tuple[Any, ...]:  # sharding pickles each row, and the default is slow
        fields = _sample_fields(self)
        return Sample, fields[:5] if fields[5:] == (NO_BOXES, "", "", None) else fields

    def __str__(self) -> str:
        return self.path

    @property
    def file(self) -> Location:
        """The image's file. `read` also finds it under other spellings of its name."""
        assert self.folder
        is_absolute = self.source.startswith("/") and self.folder.is_local
        return (Location("/") if is_absolute else self.folder) / self.source

    @property
    def label(self) -> str:
        """The class of an image that has one."""
        return self.categories[0]

    @property
    def path(self) -> str:
        """The image's name for output: valid text, without secrets."""
        return without_secrets((self.shown_as or self.source).encode(errors="replace").decode())

    def read(self) -> bytes | Image.Image:
        """Returns the file's bytes, or the caller's own image. Raises BadImageError."""
        if self.load:
            return self.load()
        assert self.folder
        if isinstance(content := read_image_file(self.folder, self.source), Reject):
            raise BadImageError(content.reason)
        return content

    def with_things(self, things: Iterable[Thing]) -> Sample:
        """Returns the sample with these objects in place of its own."""
        return replace(self, boxes=replace(self.boxes, things=tuple(things)))

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that a dataset stores."""
        return {
            "source": self.source,
            "captions": self.captions,
            "categories": self.categories,
            "image_id": self.image_id,
        }


_sample_fields = attrgetter(*Sample.__slots__)


@dataclass(frozen=True, slots=True)
class Reject:
    """An image or caption that is left out, with the reason."""

    source: str
    reason: str
    kind: Literal["image", "caption"] = "image"
    """`caption`: only a caption was left out."""
    filter: Filter | None = None
    """The user's filter that removed it, if any. Such rejects do not count as failures."""
    folder: Location | None = None
    """The folder that `source` starts from, as in the samples beside it."""
    keeps_image: bool = False
    """True if the source says that this is no caption. The image is then kept without one."""

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that a dataset stores."""
        fields = {"source": self.source, "reason": self.reason, "kind": self.kind}
        return fields | ({"filter": self.filter} if self.filter else {})


Entry = Sample | Reject


@dataclass(frozen=True, slots=True)
class PackedImage:
    """An image inside a larger file, with the entries about it."""

    position: int
    """Its row in that file."""
    name: str
    """Its own file name, if it has one. Rows with the same name and bytes are one image."""
    content: bytes | None
    """None if the entries hold no sample."""
    entries: list[Entry]


class Pack(Protocol):
    """A file, or a part of one, whose images can only be read in their order."""

    @property
    def file(self) -> Location:
        """The file that holds the images."""

    def images(self) -> Iterator[PackedImage]:
        """Yields each image."""


@dataclass(frozen=True)
class Stream:
    """Entries that are read from their source at each pass, so that they take no memory."""

    read: Callable[[], Iterable[Entry]]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.read())


@dataclass(frozen=True)
class ImageSet:
    """The images of one split: files, and packs that hold images inside."""

    name: str
    """The split's name."""
    origin: Location
    """The file or folder that lists the images; the first one, if there are several."""
    identity: str
    """A fingerprint of the annotation files, or of the file list. It ignores the images' bytes."""
    entries: Iterable[Entry] = ()
    """The image files, as a list or a `Stream`. Those with one folder and name are one image."""
    classes: tuple[str, ...] = ()
    packs: Sequence[Pack] = ()
    needs_captions: bool = False
    """True if the set was read for its captions. Some of its images may lack one."""
    tars_in: Location | None = None
    """The folder that the tars' labels start from, if the set is nothing but tars."""
    class_ids: tuple[str, ...] = ()
    """Each class's id in the annotation file, if it has one."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the files were read."""
    labels_are_cells: bool = False
    """True if each label is the text of a table's cell, which may join several."""

    @property
    def tars(self) -> Sequence[Tar]:
        """The packs of a set that is nothing but tars; none for any other set."""
        return cast("Sequence[Tar]", self.packs) if self.tars_in else ()

    def read(self) -> ImageSet:
        """Returns the set with its entries in memory."""
        return replace(self, entries=list(self.entries))

    def samples(self) -> list[Sample]:
        """Returns the entries that are samples."""
        return [entry for entry in self.entries if isinstance(entry, Sample)]

    def rejects(self) -> list[Reject]:
        """Returns the entries that are rejects."""
        return [entry for entry in self.entries if isinstance(entry, Reject)]

    def files(self) -> list[Location]:
        """Returns the image file of each sample."""
        return [sample.file for sample in self.samples()]

    def relabelled(self, names: Sequence[str], classes: tuple[str, ...]) -> ImageSet:
        """Returns the set with these classes. `names` says what each of its own classes becomes."""
        label_of = {name: label for label, name in enumerate(classes)}
        samples = [
            each.with_things(replace(t, label=label_of[names[t.label]]) for t in each.boxes.things)
            for each in self.samples()
        ]
        return replace(self, entries=samples, classes=classes, class_ids=())

    def hold_out(self, most: int) -> tuple[ImageSet, ImageSet]:
        """Divides hashed samples into `train` and `val`: a fifth of each class, or about `most`.

        Each class gives its images with the lowest checksums. That is a random sample which ignores
        names, and changes little when images are added. Copies of an image stay together, an image
        of several classes counts for the rarest, and each class keeps a training image.
        """
        samples = self.samples()
        group_of, classes = _groups_of_copies(samples), defaultdict[str, set[str]](set)
        for checksum, own in _classes_by_checksum(samples).items():
            classes[group_of[checksum]] |= own
        left = Counter(name for own in classes.values() for name in own)
        by_class: dict[str, list[str]] = defaultdict(list)
        for group in sorted(classes):
            by_class[min(classes[group], key=lambda name: (left[name], name))].append(group)
        share, held = min(HOLD_OUT_SHARE, most / max(1, len(samples))), set()
        for _, candidates in sorted(by_class.items()):
            wanted = max(1, round(share * len(candidates)))
            for group in candidates:
                if wanted and all(left[name] > 1 for name in classes[group]):
                    held.add(group)
                    left.subtract(classes[group])
                    wanted -= 1
        train = [each for each in samples if group_of[each.checksum] not in held]
        val = [each for each in samples if group_of[each.checksum] in held and each.categories]
        return replace(self, name="train", entries=train), replace(self, name="val", entries=val)


def _groups_of_copies(samples: Sequence[Sample]) -> dict[str, str]:
    """Maps each checksum to its own, or to the lowest among Roboflow's copies of that image."""
    copies: dict[str, list[str]] = defaultdict(list)
    for sample in samples:
        if match := _ROBOFLOW_COPY.fullmatch(sample.source):
            copies[match[1]].append(sample.checksum)
    groups = {sample.checksum: sample.checksum for sample in samples}
    for checksums in copies.values():
        groups |= dict.fromkeys(checksums, min(groups[each] for each in checksums))
    return groups


def _classes_by_checksum(samples: Sequence[Sample]) -> dict[str, set[str]]:
    """Returns the classes of each image that may be held out.

    That rules out an image without a class, which nobody may have labelled, and one whose copies
    are labelled differently.
    """
    versions: dict[str, set[frozenset[str]]] = defaultdict(set)
    for sample in samples:
        if sample.categories:
            versions[sample.checksum].add(frozenset(sample.categories))
    return {checksum: set(*own) for checksum, own in versions.items() if len(own) == 1}


def count_shared(train: Iterable[Hashable], val: Iterable[Hashable]) -> int:
    """Returns how many validation images also occur in training, given a key for each image.

    Only the validation keys are held in memory.
    """
    unseen = Counter(val)
    return sum(unseen.pop(key, 0) for key in train)


def warn_of_shared(shared: int, total: int, data: object) -> None:
    """Warns if `shared` of the `total` validation images also occur in training."""
    if shared:
        log.warning(
            "%d of the %d validation images of %s also occur in training, with the same bytes, "
            "so the scores will be too good. Remove them from training or from validation.",
            *(shared, total, data),
        )


def too_many_rejected(faulty: int, given: int, share: float = MAX_REJECTED) -> bool:
    """True if more of the `given` images are missing or unreadable than a command accepts."""
    return faulty > max(min(ALWAYS_TOLERATED, given / 2), share * given)


def read_image_file(folder: Location, name: str) -> bytes | Reject:
    """Returns the bytes of an image file under any spelling, or a reject if it cannot be read."""
    for file in candidate_paths(folder, name):
        try:
            if file.is_local:
                require_file_size(file.size())
            return file.read_bytes()
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
            continue
        except BadImageError as error:
            return Reject(name, str(error))
        except OSError as error:
            if not file.is_local:  # an outage is not the image's fault
                raise
            return Reject(name, f"it cannot be read: {error.strerror}")
    return Reject(name, f"there is no such file under {folder}")
