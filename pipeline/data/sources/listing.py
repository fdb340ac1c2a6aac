"""What every source gives the sharder."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from pipeline.storage import Location


@dataclass(frozen=True, slots=True)
class Sample:
    source: str
    """The image's name as the source gives it."""
    captions: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    image_id: int | str | None = None
    """As the source's annotations number it, so that captions can be scored against them."""

    @property
    def path(self) -> str:
        return self.source.replace("\\", "/")


@dataclass(frozen=True, slots=True)
class Reject:
    source: str
    reason: str
    kind: Literal["image", "caption"] = "image"
    """`caption`: one caption was left out, and its image kept."""


@dataclass(frozen=True)
class Listing:
    images: Location
    """The folder that the samples' paths start from."""
    samples: list[Sample]
    rejects: list[Reject] = field(default_factory=list)
    classes: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceSplit:
    name: str
    origin: Location
    identity: str
    """A fingerprint of the annotation files, or of the file list."""
    read: Callable[[], Listing]
