"""The interface between `virtex predict` and the models that it runs."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

from PIL import Image

from pipeline.config import DataConfig
from pipeline.data.images.value_range import Scaling
from pipeline.errors import UsageError
from pipeline.inference.inputs import Input
from pipeline.io.storage import Location, is_plain_name
from pipeline.runs.folder import RESERVED_NAMES, RunFolder

Prediction = dict[str, Any]
"""A classifier's `label` and `score`, with every class's under `scores` if it is multi-label.

Or a detector's `objects`: each has `label`, `score` and `box`, and may have its dataset's
`category_id` and a `segmentation` in COCO's run-length encoding.
"""


class Predictor(Protocol):
    """A finished run's model, with its preprocessing, on the best device at hand."""

    kind: Literal["classifier", "detector"]
    classes: Sequence[str]
    data: DataConfig
    """The settings that its images are prepared with, such as the value range."""

    def predict(
        self, inputs: Sequence[Input], batch_size: int, scaling: Scaling
    ) -> Iterator[Prediction | str]:
        """Yields, in order, each image's prediction or the reason why it cannot be read."""

    def draw(self, image: Image.Image, prediction: Prediction) -> Image.Image:
        """Returns a picture of the upright image with its prediction."""


def run_with_head(storage: Location, name: str) -> RunFolder:
    """Returns the folder of the run that a user named. Refuses a path or a backbone's name."""
    if is_plain_name(name) and name not in RESERVED_NAMES:
        return RunFolder(storage, name)
    raise UsageError(
        f'"{name}" is not the name of a run, and a backbone alone has no trained head. Give a name '
        "from `virtex status` first, or train a run with `virtex transfer` or `virtex pretrain`."
    )
