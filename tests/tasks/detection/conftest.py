import json
import shutil

import pytest

from pipeline.data.content import Hasher
from pipeline.io.storage import Location
from pipeline.model.backbone_sources import find_backbone
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import parse_overrides, resolve
from pipeline.runs.run import Run
from pipeline.tasks.base import open_task
from pipeline.tasks.detection.protocol import PROTOCOLS
from pipeline.train.world import World

pytest.importorskip("detectron2")

SMALL_DETECTOR = (
    "MODEL.FPN.OUT_CHANNELS=32",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN=16",
    "MODEL.RPN.POST_NMS_TOPK_TEST=4",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE=8",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION=4",
    "MODEL.ROI_BOX_HEAD.FC_DIM=64",
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION=7",
    "MODEL.ROI_MASK_HEAD.NUM_CONV=1",
    "MODEL.ROI_MASK_HEAD.CONV_DIM=32",
    "TEST.DETECTIONS_PER_IMAGE=4",
)


def read_dataset(task, root):
    return PROTOCOLS[task].reader(Location.parse(root), Hasher())


@pytest.fixture(scope="session")
def small():
    """`small("KEY=VALUE")` is the setting for a detector that trains in a moment."""
    return lambda *more: f"detection.options={json.dumps([*SMALL_DETECTOR, *more])}"


@pytest.fixture(scope="session")
def configured(small):
    def config(task, *settings, recipe="smoke"):
        typed = [small(), *settings] if recipe == "smoke" else settings
        return resolve(read_recipe(recipe), parse_overrides(typed), task)

    return config


@pytest.fixture
def finetuned(tmp_path, configured):
    """Fine-tunes a random backbone in this process. Gives the outcome, the backbone and the run."""

    def finetune(task, root, *settings, name="run", supervised=False):
        config, storage = configured(task, *settings), Location.parse(tmp_path / "store")
        backbone = find_backbone("random", storage, config).load().module()
        run, root = Run(storage, name), Location.parse(root)
        data = open_task(task, root, config, Hasher(storage))
        outcome = data.measure(supervised, backbone, config, run, World.single_process())
        return outcome, backbone, run

    return finetune


@pytest.fixture
def coco(scenes, tmp_path):
    """Eight training and four evaluation scenes as COCO and LVIS, for the test to change."""
    return shutil.copytree(scenes("coco", 8), tmp_path / "coco")


@pytest.fixture
def voc(scenes, tmp_path):
    return shutil.copytree(scenes("voc", 8), tmp_path / "VOCdevkit")


@pytest.fixture
def edit(coco):
    """`edit(change, NAME, ...)` calls `change` on the content of these annotation files."""

    def apply(change, *names):
        for name in names or ("instances_train2017",):
            file = coco / f"annotations/{name}.json"
            content = json.loads(file.read_text())
            change(content)
            file.write_text(json.dumps(content))

    return apply


@pytest.fixture
def real_root(real_data, request):
    """`real_root(task)` is the real sample of a task."""

    def root(task):
        if task == "lvis":
            return request.getfixturevalue("real_lvis")
        return real_data({"coco": "coco", "voc-det": "VOCdevkit"}[task])

    return root
