from typing import get_args

import pytest
import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.structures import Boxes
from torch import nn

from pipeline.config import Architecture
from pipeline.data.images.augment import network_input
from pipeline.model.backbone import ResNet
from pipeline.tasks.detection.detector import Detector
from pipeline.tasks.detection.protocol import PROTOCOLS
from pipeline.tasks.detection.settings import detector_settings
from pipeline.train.optimizer import lr_multiplier


def on_meta(task, architecture="resnet50", classes=80, **how):
    """Shapes without storage, which builds at once."""
    with torch.device("meta"):
        return Detector(detector_settings(PROTOCOLS[task], architecture, classes, (), **how))


def distinct_backbone():
    torch.manual_seed(0)
    backbone = ResNet("resnet18").eval()
    for tensor in backbone.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1)
    return backbone


@pytest.mark.parametrize("task", ["coco", "voc-det"])
@pytest.mark.parametrize("architecture", get_args(Architecture))
def test_the_detector_has_the_backbones_architecture(task, architecture):
    detector = on_meta(task, architecture)
    with torch.device("meta"):
        backbone = ResNet(architecture)
    detector.start_from(backbone)
    parts = [detector.backbone.bottom_up] if task == "coco" else [detector.backbone]
    parts += [] if task == "coco" else list(detector.roi_heads.res5)[:-1]
    own = [weight.shape for part in parts for weight in part.parameters()]
    assert sorted(own) == sorted(weight.shape for weight in backbone.parameters())


@pytest.mark.parametrize("task", ["coco", "voc-det"])
def test_the_detector_computes_the_backbones_features_and_gives_its_weights_back(task, configured):
    backbone = distinct_backbone()
    detector = Detector(
        detector_settings(PROTOCOLS[task], "resnet18", 2, configured(task).detection.options)
    )
    detector.eval().start_from(backbone)
    pixels = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
    with torch.no_grad():
        images = detector.preprocess_image([{"image": pixels[0].permute(2, 0, 1)}]).tensor
        if task == "coco":
            features = detector.backbone.bottom_up(images)["res5"]
        else:
            features = detector.roi_heads.res5[:-1](detector.backbone(images)["res4"])
        expected = backbone(network_input({"pixels": pixels}))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)

    other = ResNet("resnet18")
    detector.copy_into(other)
    torch.testing.assert_close(other.state_dict(), backbone.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("task", "norms"), [("coco", 53 + 8), ("lvis", 53 + 8), ("voc-det", 54)])
def test_on_gpus_everything_trains_with_synchronised_undecayed_norms(task, norms):
    detector = on_meta(task, gpu=True)
    synchronised = [m for m in detector.modules() if isinstance(m, nn.SyncBatchNorm)]
    assert len(synchronised) == norms
    assert all(weight.requires_grad for weight in detector.parameters())
    names = {name for name, _ in detector.named_parameters() if ".norm." in name}
    assert detector.norm_weights() == names and len(names) == 2 * norms


def test_only_the_supervised_lvis_baseline_has_frozen_norms_and_none_in_the_fpn():
    def norms(task):
        kinds = (FrozenBatchNorm2d, nn.SyncBatchNorm)
        modules = on_meta(task, supervised=True, gpu=True).modules()
        return [type(module) for module in modules if isinstance(module, kinds)]

    assert norms("lvis") == [FrozenBatchNorm2d] * 53
    assert norms("coco") == [nn.SyncBatchNorm] * 61


@pytest.mark.filterwarnings("ignore:pkg_resources")
@pytest.mark.parametrize(
    ("task", "classes", "published"),
    [
        ("coco", 80, "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"),
        ("lvis", 1203, "LVISv1-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"),
        ("voc-det", 20, "PascalVOC-Detection/faster_rcnn_R_50_C4.yaml"),
    ],
)
def test_the_settings_differ_from_detectron2s_baselines_as_the_protocol_does(
    task, classes, published
):
    from detectron2 import model_zoo

    from pipeline.recipes.keys import flatten

    ours = flatten(detector_settings(PROTOCOLS[task], "resnet50", classes, (), gpu=True))
    theirs = flatten(model_zoo.get_config(published))
    read = ("MODEL.", "TEST.", "DATALOADER.REPEAT_THRESHOLD")
    assert {key for key in ours if key.startswith(read) and ours[key] != theirs[key]} == {
        *("MODEL.WEIGHTS", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.BACKBONE.FREEZE_AT"),
        *("MODEL.RESNETS.NORM", "MODEL.RESNETS.STRIDE_IN_1X1"),
        "MODEL.ROI_HEADS.NAME" if task == "voc-det" else "MODEL.FPN.NORM",
    }


@pytest.mark.parametrize(
    ("task", "steps", "warmup", "drops"),
    [
        ("coco", 180_000, 1000, (120_000, 160_000)),
        ("lvis", 180_000, 1000, (120_000, 160_000)),
        ("voc-det", 24_000, 100, (18_000, 22_000)),
    ],
)
def test_the_paper_recipe_has_the_protocols_schedule(configured, task, steps, warmup, drops):
    config = configured(task, recipe="paper")
    assert (config.train.total_steps(1), config.train.batch_size) == (steps, 16)
    assert (config.optim.lr, config.optim.reference_batch) == (0.02, 16)
    at = [warmup, drops[0] - 1, drops[0], drops[1] - 1, drops[1]]
    rates = [lr_multiplier(step, steps, config.optim) for step in at]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert lr_multiplier(warmup - 1, steps, config.optim) < 1


def test_in_bf16_a_region_is_pooled_from_where_it_is(configured):
    cfg = detector_settings(
        PROTOCOLS["voc-det"], "resnet18", 2, configured("voc-det").detection.options
    )
    pooler = Detector(cfg).roi_heads.pooler
    ramp = torch.arange(84.0).expand(1, 1, 84, 84)  # whole numbers, which bf16 holds exactly
    boxes = [Boxes(torch.tensor([[1027.0, 1027.0, 1083.0, 1083.0]]))]  # and these, which it cannot
    with torch.autocast("cpu", torch.bfloat16):
        pooled = pooler([ramp.bfloat16()], boxes)
    torch.testing.assert_close(pooled, pooler([ramp], boxes))
