"""`coco`, `lvis` and `voc-det`. The only importer of detectron2 and lvis, and only when called."""

import logging
import posixpath

from pipeline.config import Config
from pipeline.model.backbone import Backbone
from pipeline.runs.folder import RunFolder
from pipeline.storage import Location
from pipeline.train.task import Outcome
from pipeline.train.world import World
from pipeline.transfer.detection.coco_files import read_coco, read_lvis
from pipeline.transfer.detection.dataset import Dataset, require_images
from pipeline.transfer.detection.libraries import require_libraries
from pipeline.transfer.detection.voc_files import read_voc
from pipeline.transfer.survey import Survey

log = logging.getLogger(__name__)

_READERS = {"coco": read_coco, "lvis": read_lvis, "voc-det": read_voc}


def read_dataset(task: str, root: Location) -> Dataset:
    return _READERS[task](root)


def survey(task: str, root: Location, config: Config) -> Survey:
    """Refuses all that can be known to be wrong before a worker starts."""
    require_libraries(task)
    from pipeline.transfer.detection.trial import require_workable

    dataset = read_dataset(task, root)
    require_images(dataset.train, dataset.val)
    require_workable(task, config.detection)
    if dataset.left_out:
        counts = (f"{why.replace('_', ' ')} {count:,}" for why, count in dataset.left_out.items())
        log.info("%s does not train on: %s.", task, ", ".join(counts))
    records = () if task == "voc-det" else dataset.val.records
    names = [posixpath.basename(record.file.relative) for record in records]
    return Survey(dataset.identity(), len(dataset.train.records), len(dataset.val.records), names)


def finetune(
    task: str,
    root: Location,
    supervised: bool,
    backbone: Backbone,
    config: Config,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Every rank calls this. It leaves the fine-tuned weights in `backbone`."""
    require_libraries(task)
    from pipeline.transfer.detection.finetuning import Finetuning

    finetuning = Finetuning(
        task, read_dataset(task, root), supervised, backbone, config, run, world
    )
    return finetuning.complete()
