"""`coco`, `lvis` and `voc-det`. The only importer of detectron2 and lvis, and only when called."""

from pipeline.config import Config
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder
from pipeline.storage import Location
from pipeline.train.task import Outcome
from pipeline.train.world import World
from pipeline.transfer.survey import Survey


def survey(task: str, root: Location, config: Config) -> Survey:
    raise NotImplementedError


def finetune(
    task: str,
    root: Location,
    supervised: bool,
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    raise NotImplementedError
