"""The pretraining objectives, by their name in `model.objective`."""

from pipeline.errors import UsageError, did_you_mean
from pipeline.model.objectives.base import Objective
from pipeline.model.objectives.bicaptioning import Bicaptioning

OBJECTIVES: dict[str, type[Objective]] = {
    "bicaptioning": Bicaptioning,
}


def objective_named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise UsageError(
            f'model.objective cannot be "{name}".{did_you_mean(name, OBJECTIVES)} '
            f"It should be one of {', '.join(OBJECTIVES)}."
        )
    return OBJECTIVES[name]
