import argparse
import collections
import pathlib
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import pipeline
from pipeline.errors import UsageError
from tests.support.command import REPOSITORY


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return torchvision.models.resnet18().eval()


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(content):
        torch.save(content, tmp_path / "weights.pth")
        return pipeline.load_backbone(tmp_path / "weights.pth", tmp_path)

    return saved_and_loaded


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def other(state):
    """A second copy of the network, which must not be taken."""
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def moco(state):
    tensors = under("module.encoder_k.", other(state)) | under("module.encoder_q.", state)
    tensors |= {"module.queue": torch.zeros(4, 8), "module.queue_ptr": torch.zeros(1)}
    tensors["module.encoder_q.fc.0.weight"] = torch.zeros(4, 4)
    return {"epoch": 200, "args": argparse.Namespace(lr=0.03), "state_dict": tensors}


def sequential(state):
    places = ["conv1", "bn1", "", "", "layer1", "layer2", "layer3", "layer4", "", "fc"]
    parts = ((name.partition("."), tensor) for name, tensor in state.items())
    return {f"{places.index(stage)}.{rest}": tensor for (stage, _, rest), tensor in parts}


class Settings(dict):
    pass


def with_settings(state):
    args = argparse.Namespace(out=pathlib.Path("runs"), make=torch.nn.ReLU)
    settings = Settings(args=args, seen=collections.defaultdict(list, a=[1]))
    return {"net": state, "hyper_parameters": settings, "best": np.float64(3), "rng": np.ones(3)}


def side_by_side(unwanted, wanted):
    return lambda state: {"state_dict": under(unwanted, other(state)) | under(wanted, state)}


LAYOUTS = {
    "torchvision": lambda state: state,
    "older torchvision": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "parallel": lambda state: {"model": under("module.", state)},
    "compiled blocks": lambda state: {k.replace(".0.", ".0._orig_mod."): state[k] for k in state},
    "moco": moco,
    "dino": lambda state: {
        "student": under("module.backbone.", other(state)),
        "teacher": under("backbone.", state) | {"head.mlp.0.weight": torch.zeros(8, 512)},
    },
    "timm": lambda state: {"state_dict": other(state), "state_dict_ema": state},
    "averaged": lambda state: {
        "model": other(state),
        "model_ema": under("module.", state) | {"n_averaged": torch.tensor(3)},
    },
    "mmengine": lambda state: {
        "state_dict": under("backbone.", state),
        "ema_state_dict": under("module.backbone.", other(state)),
        "message_hub": {},
    },
    "byol": side_by_side("target_encoder.net.", "online_encoder.net."),
    "lightly moco": side_by_side("backbone_momentum.", "backbone."),
    "sequential": lambda state: {"state_dict": under("backbone.", sequential(state))},
    "registered twice": lambda state: under("encoder.", state) | under("net.0.", state),
    "swav": lambda state: under("module.", state | {"prototypes.weight": torch.zeros(3)}),
    "python objects": with_settings,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_known_layout_gives_the_resnets_features(load, resnet, layout):
    images = torch.randn(2, 3, 64, 64)
    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(images)
    assert torch.equal(load(LAYOUTS[layout](resnet.state_dict()))(images), expected)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"layer3.0.bn1.running_var": None}, r"Missing: layer3\.0\.bn1\.running_var"),
        ({"neck.weight": torch.zeros(3)}, r"Unexpected: neck\.weight"),
        ({"conv1.weight": torch.zeros(64, 3, 3, 3)}, r"conv1\.weight is \[64, 3, 3, 3\]"),
        ({"bn1.bias": torch.full((64,), torch.nan)}, r"NaN or infinity in bn1\.bias"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_its_tensors_named(load, resnet, change, said):
    with pytest.raises(UsageError, match=said):
        load({k: v for k, v in (resnet.state_dict() | change).items() if v is not None})


def test_code_in_a_file_is_never_run(load, tmp_path):
    class WritesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(UsageError, match=r"weights\.pth"):
        load({"weights": WritesAFile()})
    assert not (tmp_path / "ran").exists()


def test_a_runs_model_and_checkpoint_hold_its_backbone(pretrained):
    run = pretrained.storage / "runs/base"
    expected = safetensors.torch.load_file(run / "backbone.safetensors")
    for file in ("model.safetensors", "checkpoints/step-000000010.safetensors"):
        loaded = pipeline.load_backbone(run / file, pretrained.storage).state_dict()
        torch.testing.assert_close(dict(loaded), expected, rtol=0, atol=0)


def test_loading_a_backbone_imports_neither_ray_nor_mlflow(pretrained):
    program = (
        "import sys, torch, pipeline\n"
        "assert isinstance(pipeline.load_backbone('base', sys.argv[1]), torch.nn.Module)\n"
        "assert not {'ray', 'mlflow', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, pretrained.storage], check=True, cwd=REPOSITORY)


@pytest.mark.parametrize("prefix", ["model.", "net.encoder.", "backbone.", "student.module.cnn."])
def test_the_one_resnet_in_a_checkpoint_is_taken_under_any_prefix(virtex, tmp_path, prefix):
    resnet = torchvision.models.resnet18().state_dict()
    others = {"projector.weight": torch.zeros(3), "loss.scale": torch.ones(())}
    torch.save({"state_dict": under(prefix, resnet) | others, "epoch": 3}, tmp_path / "a.ckpt")
    finished = virtex("export", tmp_path / "a.ckpt", tmp_path / "b.pth", "--format", "torchvision")
    assert f'"state_dict.{prefix}"' in finished.err
    del resnet["fc.weight"], resnet["fc.bias"]
    torch.testing.assert_close(dict(torch.load(tmp_path / "b.pth")), dict(resnet), rtol=0, atol=0)


def test_resnets_that_no_rule_chooses_between_are_named(load, resnet):
    state, deeper = resnet.state_dict(), torchvision.models.resnet34().state_dict()
    with pytest.raises(UsageError, match=r"'left\.', 'right\.'"):
        load({"left": state, "right": other(state)})
    with pytest.raises(UsageError, match=r"'student\.', 'teacher\.'"):
        load({"student": state, "teacher": deeper})


def test_a_checkpoint_of_a_named_timm_architecture_gives_its_features(virtex, tmp_path):
    model = timm.create_model("test_vit", num_classes=0).eval()
    decoder = {"mask_token": torch.zeros(1, 1, 8), "decoder_embed.weight": torch.zeros(8, 64)}
    state = model.state_dict() | decoder
    torch.save({"model": other(state), "model_ema": state}, file := tmp_path / "mae.pth")
    noise = np.random.default_rng(0).integers(256, size=(90, 130, 3), dtype=np.uint8)
    (image := Image.fromarray(noise)).save(tmp_path / "a.png")
    command = "embed", file, tmp_path / "a.png", "--out", tmp_path / "e.parquet"

    assert "model.backbone=timm:NAME" in virtex(*command).refusal
    assert "reg_token" in virtex(*command, "model.backbone=timm:test_vit2").refusal
    patches = "model.backbone=timm:test_vit", "model.backbone_args.patch_size=8"
    assert "patch_embed.proj.weight" in virtex(*command, *patches).refusal
    assert "model_ema." in virtex(*command, "model.backbone=timm:test_vit").err
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    (found,) = pq.read_table(tmp_path / "e.parquet")["embedding"].to_pylist()
    assert found == pytest.approx(model(transform(image)[None])[0].tolist(), abs=1e-4)

    named = "--architecture", "timm:test_vit"
    assert virtex("export", file, tmp_path / "out", "--format", "timm", *named).status == 0
    exported = pipeline.load_backbone(tmp_path / "out").state_dict()
    torch.testing.assert_close(dict(exported), dict(model.state_dict()), rtol=0, atol=0)
