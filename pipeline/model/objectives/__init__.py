"""The pretraining objectives, by their name in `model.objective`."""

from pipeline.errors import UsageError, did_you_mean
from pipeline.model.objectives.base import Objective
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.model.objectives.contrastive import Contrastive
from pipeline.model.objectives.forward import ForwardCaptioning
from pipeline.model.objectives.masked_lm import MaskedLanguageModelling
from pipeline.model.objectives.multilabel import MultiLabelClassification
from pipeline.model.objectives.token_classification import TokenClassification

OBJECTIVES: dict[str, type[Objective]] = {
    "bicaptioning": Bicaptioning,
    "forward": ForwardCaptioning,
    "masked_lm": MaskedLanguageModelling,
    "token_classification": TokenClassification,
    "multilabel": MultiLabelClassification,
    "contrastive": Contrastive,
}


def objective_named(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        raise UsageError(
            f'model.objective cannot be "{name}".{did_you_mean(name, OBJECTIVES)} '
            f"It should be one of {', '.join(OBJECTIVES)}."
        )
    return OBJECTIVES[name]
