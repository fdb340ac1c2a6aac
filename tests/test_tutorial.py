"""Follows docs/tutorial.md on its generated scenes, with a small random model for the download."""

import csv
import re
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from pipeline import load_backbone
from tests.support.command import Virtex
from tests.support.pages import blocks
from tests.support.timm_models import timm_folder

DOWNLOAD = "timm:resnet18.a1_in1k"
# The start is random, so it has everything to learn and nothing to keep.
LEARNING = "train.steps=100", "model.freeze=0.3", "model.distill=0.01", "optim.backbone_lr=0.03"
SMALL = *LEARNING, "caption.previews=0"


@pytest.fixture(scope="module")
def followed(tmp_path_factory, untracked, text_encoder):
    """The working folder, the output of each `virtex` command, and the last script's variables."""
    root = tmp_path_factory.mktemp("tutorial")
    timm_folder(start := root / "start", "efficientnet")
    setup, *steps = blocks("tutorial.md", "sh")
    make_scenes, use_export = blocks("tutorial.md", "python")
    script = f'{setup}echo "$PWD"; echo "$VIRTEX_STORAGE"'
    folder, storage = subprocess.check_output(["sh", "-ec", script], cwd=root, text=True).split()
    outputs, printed, variables = {}, [], {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(make_scenes, {})
        for line in "".join(steps).replace("\\\n", "").splitlines():
            program, *arguments = shlex.split(line.replace(DOWNLOAD, str(start)))
            if program != "virtex":
                printed.append(subprocess.check_output([program, *arguments], text=True))
                continue
            done = Virtex(storage)(
                *arguments, *(*SMALL, text_encoder) * (arguments[0] == "pretrain")
            )
            assert done.status == 0 and "Warning" not in done.out, done.out + done.err
            outputs.setdefault(arguments[0], []).append(done.out)
            printed.append(done.err + done.out)
            if "--plan" in arguments:
                assert not Path(storage, "runs").exists()
        exec(use_export, variables)
    return SimpleNamespace(
        folder=Path(folder), outputs=outputs, printed="".join(printed), variables=variables
    )


def number_after(name, text):
    return float(re.search(rf"{name} ([\d.]+)", text)[1])


def test_the_data_is_sharded_and_inspected(followed):
    (summary,) = followed.outputs["inspect"]
    assert "train: 800 images, 4,000 captions, 0 rejected" in summary
    assert "val: 200 images, 1,000 captions, 0 rejected" in summary
    assert "truncated (over 30 tokens): 0%" in summary and "train and val: none (exact)" in summary
    assert (followed.folder / "inspect-mine.html").read_text().count("data:image/png") == 24


def test_training_follows_the_plan_and_beats_the_start(followed):
    plan, run = followed.outputs["pretrain"]
    assert number_after("Steps +", plan) == number_after("of step", run) == 100
    assert number_after("cluster probe .* before,", run) > number_after("\ncluster probe", run) + 5
    before, after = (number_after("top1", each) for each in followed.outputs["transfer"])
    assert after > before + 10
    report = (followed.folder / "report/report.html").read_text()
    assert f"{before:.1f}" in report and f"{after:.1f}" in report


def test_the_predictions_have_the_classifiers_accuracy(followed):
    with (followed.folder / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    right = sum(row["label"] == Path(row["image"]).parent.name for row in rows)
    assert len(rows) == 200
    assert right / 2 == pytest.approx(
        number_after("stored_top1", followed.outputs["transfer"][1]), abs=1
    )


def test_timm_computes_the_trained_backbones_features(followed):
    images = followed.variables["transform"](followed.variables["image"])[None]
    assert images.shape == (1, 3, 64, 64)
    ours = load_backbone("adapted", storage=followed.folder / "store").eval()
    torch.testing.assert_close(followed.variables["features"], ours.pooled(images))
    start = safetensors.torch.load_file(followed.folder.parent / "start/model.safetensors")
    assert not all(torch.equal(start[key], value) for key, value in ours.state_dict().items())


def test_the_page_quotes_lines_that_the_commands_still_print(followed):
    """Numbers, paths, quoted captions and lists of words may differ."""

    def form(line):
        line = re.sub(r"  val_\w+ [\d.]+( \(step \d+\))?", "", line)  # depends on the timing
        line = re.sub(
            r'\S*/\S*|timm:\S+|".*"|(?<=words: ).*|(?<=Time ).*|(?<= in )[bf]\w+$', "X", line
        )
        return re.sub(r"\d[\d.,:]*( [kMG]B)?|(?<=shard)s", "", " ".join(line.split())).replace(
            "  ", " "
        )

    page = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
    *outputs, _ = (
        text for language, text in re.findall(r"```(\w*)\n(.*?)```", page, re.S) if not language
    )
    printed = set(map(form, followed.printed.splitlines()))
    quoted = "".join(outputs).splitlines()
    assert len(quoted) > 20 and not [line for line in quoted if form(line) not in printed]
