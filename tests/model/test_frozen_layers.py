"""Running only the trained layers gives the whole backbone's features and gradients."""

from copy import deepcopy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pipeline.config import ModelConfig
from pipeline.model.backbone_settings import build_backbone, declared_spec
from pipeline.model.frozen_layers import split_alike, thinned_tokens
from tests.support.timm_models import MODELS

FAMILIES = {name: (f"timm:{m[0]}", m[1], m[2]) for name, m in MODELS.items()} | {
    "torchvision": ("resnet18", {}, 64),
    "resnet": ("timm:test_resnet", {}, 64),
    "densenet": ("timm:densenet121", {"block_config": (1, 1, 2, 2)}, 64),
    "regnet": ("timm:regnety_002", {}, 64),
    "eva": ("timm:eva02_tiny_patch14_224", {"depth": 3}, 84),
    "mixer": ("timm:mixer_s16_224", {"mlp_ratio": 0.25, "img_size": 96}, 96),
}


def pair(name, freeze=0.7, size=None):
    architecture, arguments, own_size = FAMILIES[name]
    torch.manual_seed(0)
    spec = declared_spec(ModelConfig(architecture, backbone_args=arguments))
    student = build_backbone(spec).eval()
    for weight in student.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    student.freeze(freeze, batch_norm=True)
    size = size or own_size
    return deepcopy(student).requires_grad_(False), student, torch.randn(8, 3, size, size)


def outputs_and_work(run, backbone):
    with FlopCounterMode(display=False) as counter:
        grid, pooled = run()
    trained = [weight for weight in backbone.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(pooled[:, ::2].sum(), trained)
    return (grid, pooled, gradients), counter.get_total_flops()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_rest_equals_the_whole_for_less_work(name):
    teacher, student, images = pair(name)
    expected, whole = outputs_and_work(lambda: student.grid_and_pooled(images), student)
    front, back = split_alike(teacher, student, images[:2])
    hidden, pooled = front.whole(images)
    found, rest = outputs_and_work(lambda: back.rest(hidden, images.shape[-1]), student)
    torch.testing.assert_close((found, pooled), (expected, expected[1]), rtol=1e-3, atol=1e-4)
    assert rest < 0.8 * whole
    torch.testing.assert_close(student.pooled(images[:1]), expected[1][:1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("case", ["nothing is frozen", "the teacher has another stem"])
def test_no_layer_is_shared_that_the_two_do_not_have_in_common(case):
    teacher, student, images = pair("torchvision", freeze=0 if case == "nothing is frozen" else 0.7)
    teacher.conv1.weight.data *= 1 if case == "nothing is frozen" else -1
    front, back = split_alike(teacher, student, images[:2])
    assert back.rest(front.whole(images)[0], 64)[1].equal(student.pooled(images))


@pytest.mark.parametrize(
    ("name", "size", "tokens"),
    [
        ("dinov2", 112, (1, 64, 36)),
        ("registers", 112, (5, 64, 36)),
        ("dinov2", 42, None),  # too few to spare any
        ("eva", 112, None),  # its rotary embedding comes after the cut
        ("mixer", 96, None),
        ("resnet", 224, None),
    ],
)
def test_tokens_are_dropped_only_where_their_order_does_not_matter(name, size, tokens):
    teacher, student, images = pair(name, size=size)
    assert thinned_tokens(split_alike(teacher, student, images[:2])[1], images[:2]) == tokens
