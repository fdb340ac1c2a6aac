"""A few validation captions and attention maps, as pretraining goes."""

from pipeline.config import Config
from pipeline.data.shards.reader import Reader
from pipeline.data.tokenizer import Tokenizer
from pipeline.model.objectives.base import Objective
from pipeline.runs.folder import RunFolder
from pipeline.train.task import Evaluation
from pipeline.train.world import World


def previews(
    model: Objective,
    tokenizer: Tokenizer,
    val: Reader,
    config: Config,
    run: RunFolder,
    world: World,
) -> list[Evaluation]:
    return []
