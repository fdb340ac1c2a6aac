import io

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
import yaml
from PIL import Image
from torchvision.transforms import functional

from pipeline.data.scenes.drawing import scene
from pipeline.io.storage import Location

pytestmark = pytest.mark.usefixtures("untracked")


def photograph():
    return Image.open(io.BytesIO(scene("export", 0).jpeg())).resize((128, 96))


def torchvision_res5(resnet, image):
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    pixels = functional.normalize(functional.to_tensor(image), mean, deviation)
    return torch.nn.Sequential(*list(resnet.children())[:-2])(pixels[None])


def saved_resnet(architecture, file):
    """Each BatchNorm has its own weights and real statistics, so that a mix-up shows."""
    torch.manual_seed(0)
    resnet = torchvision.models.get_model(architecture)
    with torch.no_grad():
        for name, module in resnet.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1).mul_(0.2 if name.endswith("bn3") else 1)
                module.bias.uniform_(-0.2, 0.2)
                module.momentum = 0.5
        torchvision_res5(resnet, photograph())
    torch.save(resnet.state_dict(), file)
    return resnet.eval()


def detectron2_res5(base, lines, image, folder):
    """As a user of detectron2 goes about it: its config, its loader, its reading of images."""
    pytest.importorskip("detectron2")
    from detectron2 import model_zoo
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.data.detection_utils import read_image
    from detectron2.modeling import build_model

    cfg = model_zoo.get_config(base)
    cfg.merge_from_file(lines)
    cfg.MODEL.DEVICE = "cpu"
    model = build_model(cfg).eval()
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    image.save(folder / "image.png")
    pixels = read_image(str(folder / "image.png"), cfg.INPUT.FORMAT)
    batch = model.preprocess_image(
        [{"image": torch.tensor(np.transpose(pixels, (2, 0, 1)).copy())}]
    )
    if "C4" in base:
        return model.roi_heads.res5(model.backbone(batch.tensor)["res4"])
    return model.backbone.bottom_up(batch.tensor)["res5"]


FPN = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"
C4 = "PascalVOC-Detection/faster_rcnn_R_50_C4.yaml"


@pytest.mark.filterwarnings("ignore:pkg_resources")
@pytest.mark.parametrize(
    ("architecture", "base", "name"),
    [
        ("resnet18", FPN, "out.pth"),
        ("resnet50", FPN, "out.pkl"),
        ("resnet50", C4, "out.pkl"),
        pytest.param("resnet34", FPN, "out.pkl", marks=pytest.mark.slow),
        pytest.param("wide_resnet50_2", C4, "out.pkl", marks=pytest.mark.slow),
        pytest.param("resnext50_32x4d", FPN, "out.pkl", marks=pytest.mark.slow),
    ],
)
def test_detectron2_computes_torchvisions_features(virtex, tmp_path, architecture, base, name):
    resnet = saved_resnet(architecture, tmp_path / "in.pth")
    arguments = tmp_path / "in.pth", tmp_path / name, "--format", "detectron2", "--json"
    result = virtex("export", *arguments).json
    with torch.no_grad():
        expected = torchvision_res5(resnet, photograph())
        features = detectron2_res5(base, result["config"], photograph(), tmp_path)
    assert expected.std() > 0.1
    assert (features - expected).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["out.pth", "out.safetensors"])
def test_torchvision_loads_a_run_with_only_fc_missing(pretrained, tmp_path, name):
    out = tmp_path / "new folder" / name
    finished = pretrained("export", "base", out, "--format", "torchvision")
    assert "torchvision.models.resnet18" in finished.out
    load = safetensors.torch.load_file if name.endswith("safetensors") else torch.load
    resnet = torchvision.models.resnet18()
    report = resnet.load_state_dict(load(out), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["fc.weight", "fc.bias"], [])
    stored = safetensors.torch.load_file(pretrained.storage / "runs/base/backbone.safetensors")
    assert all(torch.equal(resnet.state_dict()[key], tensor) for key, tensor in stored.items())


def test_the_config_lines_are_printed_and_written_beside_a_url(virtex, tmp_path):
    out = f"memory://{tmp_path.name}/r18.pkl"
    finished = virtex("export", "random", out, "--format=detectron2", "--architecture=resnet18")
    lines = Location.parse(f"{out}.yaml").read_bytes().decode()
    assert lines in finished.out and Location.parse(out).size() > 40e6
    assert yaml.safe_load(lines)["MODEL"]["WEIGHTS"] == out
    Location.parse(out).parent.delete_folder()


@pytest.mark.parametrize(
    ("out", "more", "message"),
    [
        (".", ["--format=torchvision"], "folder"),
        ("new/", ["--format=torchvision"], "new/"),
        ("file/out.pth", ["--format=torchvision"], "file/out.pth"),
        ("out.safetensors", ["--format=detectron2"], ".pkl"),
        ("out.pth", ["--format=torchvision", "--architecture=resnet50"], "resnet18"),
        ("out.pth", ["--format=caffe"], "caffe"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(pretrained, tmp_path, out, more, message):
    (tmp_path / "file").touch()
    assert message in pretrained("export", "base", f"{tmp_path}/{out}", *more).refusal
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_the_config_lines_keep_a_relative_path(pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pretrained("export", "base", "a/b.pkl", "--format=detectron2").status == 0
    assert yaml.safe_load((tmp_path / "a/b.pkl.yaml").read_text())["MODEL"]["WEIGHTS"] == "a/b.pkl"


@pytest.mark.parametrize("name", ["out.pkl", "out.pth"])
def test_weights_for_detectron2_are_refused_as_a_backbone_by_name(pretrained, tmp_path, name):
    assert pretrained("export", "base", tmp_path / name, "--format=detectron2", "--json").json
    again = pretrained("export", tmp_path / name, tmp_path / "back.pth", "--format=torchvision")
    assert name in again.refusal and "detectron2" in again.refusal


def test_an_export_replaces_no_runs_weights_and_no_file_of_its_source(pretrained, tmp_path):
    (link := tmp_path / "link").symlink_to(pretrained.storage)
    assert pretrained("export", "base", tmp_path / "timm", "--format=timm", "--json").json
    for source, out in (
        (tmp_path / "timm", tmp_path / "timm/model.safetensors"),
        (link / "runs/base/backbone.safetensors", link / "runs/base/backbone.safetensors"),
        ("base", link / "runs/base/backbone.safetensors"),
        ("base", link / "runs/base/model.safetensors"),
        (tmp_path / "timm", pretrained.storage / "runs/base/backbone.safetensors"),
    ):
        before = out.read_bytes()
        assert (
            out.name
            in pretrained("export", source, out, "--format=torchvision", "--overwrite").refusal
        )
        assert out.read_bytes() == before
