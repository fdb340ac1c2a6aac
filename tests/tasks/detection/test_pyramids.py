from dataclasses import replace

import pytest
import torch
from detectron2.modeling import FPN
from torch import nn

from pipeline.errors import UsageError
from pipeline.model.backbone import BackboneSpec, ResNet
from pipeline.model.backbone_settings import build_backbone
from pipeline.tasks.detection.detector import Detector, _try_detector
from pipeline.tasks.detection.protocol import PROTOCOLS
from pipeline.tasks.detection.pyramids import Grid, require_pyramid
from pipeline.tasks.detection.settings import detector_settings
from tests.support.timm_models import MODELS


def spec_of(name):
    architecture, arguments, _, _ = MODELS[name]
    return BackboneSpec(f"timm:{architecture}", arguments, (0.1, 0.5, 0.9), (0.2, 0.3, 0.4))


@pytest.fixture
def build(configured):
    def detector(spec, *options, freeze=0, gpu=False):
        options = *configured("coco").detection.options, *options
        cfg = detector_settings(PROTOCOLS["coco"], spec, 2, options, gpu=gpu)
        return Detector(cfg, spec, freeze)

    return detector


@pytest.mark.parametrize("name", ["vit", "registers", "convnext", "swin", "efficientnet"])
def test_a_timm_backbone_gets_its_pyramid_its_normalisation_and_its_weights_back(build, name):
    spec = spec_of(name)
    backbone, detector = build_backbone(spec), build(spec)
    detector.start_from(backbone)
    assert isinstance(detector.backbone, FPN) == (name in ("convnext", "swin", "efficientnet"))
    pixels = torch.randint(256, (1, 96, 160, 3), dtype=torch.uint8)
    with torch.no_grad():
        images = detector.eval().preprocess_image([{"image": pixels[0].permute(2, 0, 1)}]).tensor
        levels = detector.backbone(images)
    torch.testing.assert_close(images, backbone.normalise({"pixels": pixels}), atol=1e-4, rtol=0)
    sizes = [tuple(level.shape[2:]) for level in levels.values()]
    assert sizes == [(24, 40), (12, 20), (6, 10), (3, 5), (2, 3)]

    other = build_backbone(spec)
    detector.copy_into(other)
    torch.testing.assert_close(other.state_dict(), backbone.state_dict(), atol=0, rtol=0)
    assert _try_detector(detector.train()) == []  # or several workers would wait for a gradient
    assert next(detector.backbone.bottom_up.parameters()).grad is not None


@pytest.mark.parametrize("name", ["dinov2", "registers"])
def test_a_patch_of_14_covers_16_pixels_of_the_image(name):
    spec = spec_of(name)
    grid = Grid(build_backbone(replace(spec, arguments=spec.arguments | {"depth": 1})).eval(), 14)
    images = torch.zeros(2, 3, 64, 160)
    images[1, :, 34:46, 146:158] = 9
    with torch.no_grad():
        plain, marked = grid(images)["grid"]
    assert divmod(int((marked - plain).norm(dim=0).argmax()), 10) == (2, 9)


def test_batch_norm_of_a_timm_backbone_is_synchronised_on_gpus_or_frozen(build):
    def norms(*options, **how):
        model = build(spec_of("efficientnet"), *options, **how).train().backbone.bottom_up.model
        return [each for each in model.timm_model.modules() if hasattr(each, "running_mean")]

    assert all(isinstance(each, nn.SyncBatchNorm) for each in norms(gpu=True))
    *used, before_the_classifier = norms()
    assert all(each.training for each in used) and not before_the_classifier.training
    assert not any(each.training for each in norms("MODEL.RESNETS.NORM=FrozenBN"))


def test_a_resnet_freezes_the_layers_that_it_freezes_in_other_tasks(build):
    backbone = ResNet("resnet18")
    backbone.freeze(0.5, batch_norm=False)
    resnet = build(backbone.spec, freeze=0.5).backbone.bottom_up
    own, expected = (
        sum(w.numel() for w in each.parameters() if w.requires_grad) for each in (resnet, backbone)
    )
    assert own == expected


def test_a_backbone_of_one_image_size_is_refused():
    mixer = BackboneSpec("timm:gmlp_ti16_224")
    with pytest.raises(UsageError, match="gmlp_ti16_224"):
        require_pyramid(mixer)
