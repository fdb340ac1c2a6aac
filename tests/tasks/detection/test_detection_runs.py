import io
import shutil

import pytest
import safetensors.torch
import torch
from mlflow import MlflowClient
from PIL import Image
from pycocotools import mask as run_lengths

from pipeline.data.images.preprocessing import Preprocessing
from pipeline.errors import PipelineError
from pipeline.io.storage import Location
from pipeline.model.backbone_sources import find_backbone
from pipeline.runs.run import Run
from pipeline.tasks.detection.batches import TrainingBatches
from pipeline.tasks.detection.detector import Detector
from pipeline.train.checkpoints import Checkpoints
from tests.support.sources import voc_export, write_files
from tests.tasks.detection.conftest import read_dataset

TASKS = ("coco", "lvis", "voc-det")
QUICK_ADAM = (
    *("optim.name=adamw", "optim.lr=0.002", "optim.backbone_lr=0.001"),
    *("optim.reference_batch=null", "optim.decay=cosine", "optim.warmup=0.1"),
)


def command(task, root, *more):
    return "transfer", task, "--data", root, "--recipe", "smoke", "--json", *more


def near_copies(source, target):
    """Writes each image of a folder again, with the same pixels and other bytes."""
    return write_files(target, {f.name: f.read_bytes() + b"copy" for f in source.iterdir()})


def initial(run, config):
    return find_backbone("random", run.storage, config).load().tensors


def test_lvis_from_a_pretrained_run_reports_scores_overlap_and_pictures(virtex, coco, edit, small):
    assert virtex("shard", coco, "--name", "d", "--local", "--json").json
    pretrain = "pretrain", "--name", "base", "--recipe", "smoke", "--data", "d", "train.steps=1"
    assert virtex(*pretrain, "--local", "--json").json
    url = "http://images.cocodataset.org/train2017/000000000001.jpg"
    edit(lambda content: content["images"][0].update(coco_url=url), "lvis_v1_val")
    edit(lambda content: content["images"][0].update(coco_url=url[:-5] + "2.jpg"), "lvis_v1_train")

    result = virtex(*command("lvis", coco, "--backbone", "base", "--local", small())).json
    assert (result["eval_images"], result["eval_images_seen_in_pretraining"]) == (4, 1)
    assert result["lvis_version"] == "v1"
    assert set(result["metrics"]) >= {"box_AP", "mask_AP", "mask_AP75", "mask_AP_rare"}
    client = MlflowClient()
    tracked = client.get_run(result["mlflow_run_id"]).data.metrics
    assert tracked["mask_AP"] == result["metrics"]["mask_AP"] and tracked["loss_mask"] > 0
    assert len(client.list_artifacts(result["mlflow_run_id"], "pictures")) == 2


@pytest.mark.parametrize("task", ["coco", "voc-det"])
def test_every_stage_of_the_backbone_is_fine_tuned(finetuned, configured, coco, voc, task):
    outcome, backbone, run = finetuned(task, voc if task == "voc-det" else coco)
    before, after = initial(run, configured(task)), backbone.state_dict()
    for name in ("conv1.weight", "layer2.0.bn2.weight", "layer4.1.bn2.bias", "bn1.running_var"):
        assert not torch.equal(before[name], after[name]), name
    assert outcome.step == 2 and 0 <= outcome.metrics["box_AP"] <= 100
    assert ("mask_AP" in outcome.metrics) == (task == "coco")
    assert (
        Image.open(io.BytesIO((run.pictures / run.pictures.names()[0]).read_bytes())).width == 480
    )


def test_a_detector_is_never_compiled_and_is_scored_without_tf32(finetuned, coco, monkeypatch):
    def inference(*arguments, **keywords):
        tf32.append(torch.backends.cudnn.allow_tf32)
        return real(*arguments, **keywords)

    tf32, real = [], Detector.inference
    monkeypatch.setattr(Detector, "inference", inference)
    monkeypatch.setattr(torch, "compile", None)
    assert finetuned("coco", coco, "train.cuda_graphs=true")[0].step == 2
    assert tf32[-1] is False and torch.backends.cudnn.allow_tf32


def test_the_supervised_lvis_baseline_keeps_its_batch_norm(finetuned, configured, coco):
    _, backbone, run = finetuned("lvis", coco, "optim.lr=0.001", supervised=True)
    before = initial(run, configured("lvis"))
    changed = {n for n, t in backbone.state_dict().items() if not torch.equal(t, before[n])}
    assert "conv1.weight" in changed and all(before[name].ndim == 4 for name in changed)


def test_batch_norm_statistics_are_recomputed_with_the_final_weights(finetuned, configured, coco):
    _, backbone, _ = finetuned("coco", coco, "detection.precise_bn_batches=3")
    samples = read_dataset("coco", coco).train.samples()
    batches = TrainingBatches(samples, 0, configured("coco"), Preprocessing())
    images = [each["image"] for step in range(3) for each in batches(step, range(2))["inputs"]]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    features = backbone.conv1((torch.stack(images) / 255 - mean) / deviation).detach()
    close = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(backbone.bn1.running_mean, features.mean((0, 2, 3)), **close)
    torch.testing.assert_close(backbone.bn1.running_var, features.var((0, 2, 3)), **close)


def test_resuming_evaluating_and_loader_processes_change_no_weight(finetuned, small, coco):
    settings = "train.steps=3", "train.checkpoint_every=1", small("DATALOADER.REPEAT_THRESHOLD=0.5")
    whole, expected, run = finetuned("lvis", coco, *settings, "train.eval_every=1")
    for step, more in ((3, ()), (1, ("data.loader_workers=1",))):
        Checkpoints(run.checkpoints).prune(newest=step, keep=3, best=None)
        assert Checkpoints(run.checkpoints).steps()[-1] == step
        resumed, backbone, _ = finetuned("lvis", coco, *settings, *more)
        torch.testing.assert_close(backbone.state_dict(), expected.state_dict(), atol=0, rtol=0)
        assert resumed.metrics == whole.metrics
        assert resumed.details["per_class_AP"] == whole.details["per_class_AP"] != {}


@pytest.mark.parametrize("task", ["coco", "lvis"])
def test_empty_images_crowds_and_degenerate_boxes_are_counted(finetuned, coco, edit, task):
    def spoil(content):
        bare, *_, image = content["images"]
        content["annotations"] = [a for a in content["annotations"] if a["image_id"] != bare["id"]]
        sound = content["annotations"][-1] | {"image_id": image["id"]}
        packed = run_lengths.frPyObjects(sound["segmentation"], 96, 96)[0]
        content["annotations"] += [
            sound | {"iscrowd": 1, "segmentation": {"size": [96, 96], "counts": [9, 90, 9117]}},
            sound | {"bbox": [5, 5, 0, 9], "area": 0},
            sound | {"bbox": [50, 50, -9, -9], "area": -3},
            sound | {"bbox": [100, 5, 9, 9]},
            sound | {"segmentation": [[1, 2, 3, 4]]},
            sound | {"segmentation": []},
            # These three are trained on.
            sound | {"bbox": [-20, -20, 300, 300]},
            sound | {"bbox": [5, 5, 1e-7, 1e-7]},
            sound | {"segmentation": packed | {"counts": packed["counts"].decode()}},
        ]

    edit(spoil, "instances_train2017", "instances_val2017", "lvis_v1_train", "lvis_v1_val")
    Image.open(coco / "train2017/000000000002.jpg").convert("L").save(
        coco / "train2017/000000000002.jpg"
    )
    outcome, _, run = finetuned(task, coco, "train.batch_size=7", "train.steps=1")
    assert outcome.details["left_out_of_training"] == {
        "crowd_regions": 1,
        "degenerate_boxes": 3,
        "images_without_objects": 1,
        "objects_without_a_mask": 2,
    }
    assert run.rows()[-1]["grad_norm"] > 0 and outcome.metrics["mask_AP"] >= 0


def test_a_voc_export_with_png_images_and_unspecified_flags_trains(finetuned, tmp_path):
    files = voc_export({"a.png": "Unspecified", "b.png": "Unspecified"})
    files["VOC2007/JPEGImages/b.png"] += b"another file"
    files["VOC2007/ImageSets/Main/trainval.txt"] = "a"
    outcome, _, run = finetuned("voc-det", write_files(tmp_path / "export", files), "train.steps=1")
    assert len(run.pictures.names()) == 1  # the test list has the training image too
    assert run.rows()[-1]["grad_norm"] > 0 and outcome.metrics["box_AP"] >= 0


def test_voc_trains_around_empty_images_and_boxes_outside_them(finetuned, voc):
    def annotate(key, *corners):
        names = ("xmin", "ymin", "xmax", "ymax")
        box = "".join(f"<{n}>{v}</{n}>" for n, v in zip(names, corners, strict=False))
        thing = f"<object><name>red-cross</name><bndbox>{box}</bndbox></object>" if box else ""
        (voc / f"VOC2007/Annotations/{key:06d}.xml").write_text(f"<annotation>{thing}</annotation>")

    for first in (0, 8):  # of trainval, and of test
        annotate(first)
        annotate(first + 1, 50, 50, 20, 20)
        annotate(first + 2, 200.5, 200, 300, 300)
    one_by_one = "train.batch_size=6", "train.device_batch_size=1", "train.steps=1"
    outcome, _, run = finetuned("voc-det", voc, *one_by_one, "detection.precise_bn_batches=0")
    expected = {"degenerate_boxes": 1, "images_without_objects": 2}
    assert outcome.details["left_out_of_training"] == expected
    assert run.rows()[-1]["grad_norm"] > 0 and outcome.metrics["box_AP"] >= 0


def test_a_diverging_run_says_what_to_change(finetuned, coco):
    with pytest.raises(PipelineError, match=r"optim\.lr"):
        finetuned("coco", coco, "optim.lr=1e30", "optim.warmup=0", "train.steps=4")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", ["coco", "voc-det"])
def test_half_precision_starts_at_the_loss_of_fp32(finetuned, coco, voc, task, precision):
    root = voc if task == "voc-det" else coco
    settings = "train.steps=1", "detection.precise_bn_batches=0"
    exact, half = (
        finetuned(task, root, *settings, f"train.precision={name}", name=name)[0].metrics["loss"]
        for name in ("fp32", precision)
    )
    assert half == pytest.approx(exact, rel=0.2) and half != exact


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_real_samples_run(virtex, real_root, task):
    result = virtex(*command(task, real_root(task), "--backbone", "random", "--local")).json
    assert result["eval_images"] == {"coco": 211, "lvis": 40, "voc-det": 120}[task]
    assert all(value >= 0 for value in result["metrics"].values())


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_detector_overfits_a_few_images(finetuned, small, coco, voc, task):
    for name in ("instances_{}2017", "lvis_v1_{}"):
        train, val = (coco / f"annotations/{name.format(s)}.json" for s in ("train", "val"))
        train.write_text(val.read_text().replace("val2017", "train2017"))
    near_copies(coco / "val2017", coco / "train2017")
    year = voc / "VOC2007"
    near_copies(year / "JPEGImages", year / "JPEGImages/copies")
    shutil.copytree(year / "Annotations", year / "Annotations/copies")
    keys = (year / "ImageSets/Main/test.txt").read_text().split()
    (year / "ImageSets/Main/trainval.txt").write_text("".join(f"copies/{key}\n" for key in keys))
    options = small("MODEL.ANCHOR_GENERATOR.SIZES=[[28]]", "MODEL.ROI_HEADS.POSITIVE_FRACTION=0.5")
    settings = "train.steps=80", "train.batch_size=4", "train.device_batch_size=4", "data.flip=0"
    root = voc if task == "voc-det" else coco
    metrics = finetuned(task, root, options, *settings, *QUICK_ADAM)[0].metrics
    assert metrics["box_AP"] > 30 and metrics.get("mask_AP", 100) > 30


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(virtex, small, coco):
    def start(name):
        settings = "train.steps=12", "train.checkpoint_every=3"
        more = "--name", name, "--backbone", "random", "--local", *settings
        return virtex.start(*command("lvis", coco, *more, small("DATALOADER.REPEAT_THRESHOLD=0.5")))

    whole, killed = (Run(Location.parse(virtex.storage), name) for name in ("whole", "killed"))
    expected = start("whole").finish().json
    first = start("killed")
    first.until(Checkpoints(killed.checkpoints).steps)
    first.kill()
    assert Checkpoints(killed.checkpoints).steps()[-1] < 12
    second = start("killed").finish()
    assert "Resuming from the checkpoint" in second.err
    assert second.json["metrics"] == expected["metrics"]
    assert killed.backbone.read_bytes() == whole.backbone.read_bytes()


@pytest.mark.cluster
def test_two_workers_train_from_s3_with_one_batch_norm(on_cluster, finetuned, small, coco):
    storage = Location.parse(on_cluster.storage)
    storage.fs.put(str(coco), (storage / "coco").path, recursive=True)
    # With a rate of 0, statistics over both workers' images are those of one worker with all.
    settings = (
        "train.batch_size=4",
        "train.device_batch_size=4",
        "optim.lr=0",
        "train.precision=fp32",
    )
    more = "--backbone", "random", "cluster.workers=2", "detection.pictures=3", small(), *settings
    result = on_cluster.start(*command("coco", storage / "coco", *more)).finish().json
    assert (result["workers"], result["nodes"], result["eval_images"]) == (2, 2, 4)
    assert result["metrics"]["mask_AP"] >= 0
    run = Run(storage, result["name"])
    assert len(run.pictures.names()) == 3 and run.rows()[-1]["grad_norm"] > 0

    shared = safetensors.torch.load(run.backbone.read_bytes())
    alone = finetuned("coco", coco, *settings)[1].state_dict()
    for name in ("bn1.running_var", "layer4.1.bn1.running_mean"):
        torch.testing.assert_close(shared[name], alone[name], atol=5e-3, rtol=5e-3)
