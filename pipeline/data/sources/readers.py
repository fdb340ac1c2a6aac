"""Opens any source of images."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from PIL import Image

from pipeline.data.image_set import Entry, ImageSet, Pack, PackedImage, Reject, Sample, Stream
from pipeline.data.sources import listing
from pipeline.data.sources.files import visible_files
from pipeline.data.sources.label_tables import is_table_name, listed_images
from pipeline.data.sources.paths import is_image_name
from pipeline.data.sources.recognise import open_caption_source
from pipeline.data.sources.rows import Columns
from pipeline.data.sources.sample_list import SampleList
from pipeline.data.sources.tars import Tar, converted
from pipeline.errors import UsageError
from pipeline.io.storage import Location

Need = Literal["captions", "labels", "boxes", "images"]
Given = str | os.PathLike[str] | Image.Image


def open_images(
    sources: Sequence[str | Location],
    need: Need = "captions",
    *,
    images: Location | None = None,
    split: str | None = None,
    columns: Columns = Columns(),  # noqa: B008
) -> list[ImageSet]:
    """Detects the format of each source, and returns the splits that they make together."""
    paths = [each if isinstance(each, str) else each.url for each in sources]
    return [_image_set(each) for each in open_caption_source(paths, images, split, columns)]


def list_images(given: Iterable[Given]) -> Sequence[Sample]:
    """Returns a sample for each file, each image of a folder or a table, and each Pillow image."""
    samples = SampleList()
    for number, each in enumerate(given):
        if isinstance(each, Image.Image):
            samples.append(Sample(f"image-{number}", load=each.copy))
        elif (place := Location.parse(each)).is_folder():
            for name in sorted(filter(is_image_name, visible_files(place))):
                samples.append(Sample(name, folder=place, shown_as=posixpath.join(each, name)))
        elif not place.is_file():
            raise UsageError(f"There is no file or folder {place}. Check the path.")
        elif is_table_name(place.name):
            for name, file in listed_images(place).items():
                file = file or place.parent / name
                samples.append(Sample(file.name, folder=file.parent, shown_as=name))
        else:
            samples.append(Sample(place.name, folder=place.parent, shown_as=os.fspath(each)))
    samples.flush()
    return samples


@dataclass(frozen=True)
class _Pack:
    pack: listing.Pack

    @property
    def file(self) -> Location:
        return self.pack.file

    def images(self) -> Iterator[PackedImage]:
        for each in self.pack.images():
            yield PackedImage(each.position, each.name, each.content, converted(each.entries))


def _image_set(split: listing.SourceSplit) -> ImageSet:
    own, entries = split.read(), Stream(partial(_entries, split))
    packs: list[Pack] = list(map(_Pack, getattr(own, "packs", ())))
    for tars in [own] if isinstance(own, listing.TarListing) else getattr(own, "tars", ()):
        packs += (Tar(tars.images / name, name, tars.caption_fields) for name in tars.tars)
    tars_in = own.images if isinstance(own, listing.TarListing) else None
    classes = getattr(own, "classes", ())
    return ImageSet(
        split.name, split.origin, split.identity, entries, classes, packs, True, tars_in
    )


def _entries(split: listing.SourceSplit) -> Iterator[Entry]:
    own = split.read()
    for part in [own] if isinstance(own, listing.Listing) else getattr(own, "folders", ()):
        for e in part.entries:
            if isinstance(e, listing.Sample):
                yield Sample(e.source, e.captions, e.categories, e.image_id, part.images)
            else:
                yield Reject(e.source, e.reason, e.kind, e.filter, part.images)
