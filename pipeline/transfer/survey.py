"""What is learned of a task's dataset before any training starts."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Survey:
    identity: str
    """A fingerprint of the annotation files, or of the file list."""
    train_images: int
    eval_images: int
    eval_names: Sequence[str] = ()
    """The file names of the evaluation images, where pretraining on COCO may have seen them."""
