"""Writes `COMMIT.tar.xz`: a storage that a release's own code wrote, with its inputs and answers.

    python -m tests.releases.write_store COMMIT

Run it once for each release. To keep the archive small, new layers start with all but eight of
their channels at zero, where training leaves them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from PIL import Image

from pipeline.data.scenes.layouts import generate
from pipeline.io.storage import Location
from tests.support.command import REPOSITORY, wait_until
from tests.support.sources import (
    deep_ramp,
    encoded,
    noise_classes,
    noise_pairs,
    pairs,
    write_files,
    write_tar,
)
from tests.support.timm_models import timm_folder

ROOT = Path("/tmp/virtex-release")
"""Where the storage is written. Some stored files name it."""

_PROGRAM = """
import json, sys, torch, pipeline, pipeline.cli
assert pipeline.__file__.startswith(sys.path[0]), pipeline.__file__

def sparse(initialise):
    def call(tensor, *arguments, **options):
        initialise(tensor, *arguments, **options)
        if tensor.dim() == 4 or tensor.numel() > 40_000:
            tensor.data[8:] = tensor.data[:, 8:] = 0
        return tensor
    return call

for name in ("kaiming_normal_", "kaiming_uniform_", "normal_"):
    setattr(torch.nn.init, name, sparse(getattr(torch.nn.init, name)))
for command in json.loads(sys.argv[1]):
    assert pipeline.cli.main(command) == 0, command
"""

_FEATURES = """
import json, sys, torch, pipeline
pixels = torch.linspace(-2, 2, 3 * 64 * 64).view(1, 3, 64, 64)
runs = {run: pipeline.load_backbone(run, "store") for run in sys.argv[1:]}
print(json.dumps({run: model.pooled(pixels)[0, :8].tolist() for run, model in runs.items()}))
"""

SMALL = "--recipe", "smoke", "train.steps=2", "data.image_size=32", "train.keep_checkpoints=1"
TINY = "pretrain", *SMALL, "caption.previews=0", "model.objective=forward"
INTERRUPTED = *TINY, "--data", "plain", "--name", "interrupted", "train.steps=30"
WORDS = "model.objective=token_classification"  # the smallest head


def check_out(commit, code):
    code.mkdir(parents=True)
    source = subprocess.check_output(["git", "-C", REPOSITORY, "archive", commit])
    subprocess.run(["tar", "-x", "-C", code], input=source, check=True)
    return code


def write_flat_images():
    """Writes images of one colour each. The answers for them do not depend on how a crop rounds."""
    colours = "red", "navy", "gold", "teal", "white"
    write_files(
        ROOT / "flat", {f"{c}.png": encoded(Image.new("RGB", (48, 40), c), "PNG") for c in colours}
    )


def write_inputs():
    write_files(ROOT / "photos", pairs(range(12)))
    write_tar(ROOT / "tars/0.tar", pairs(range(12)))
    for seed, name in enumerate(("old", "new")):  # the same captions, names and sizes
        write_files(ROOT / name, noise_pairs(seed))
    ramps = {f"{n}.tif": deep_ramp(4095 - n) for n in range(12)}
    write_files(ROOT / "deep", ramps | {f"{n}.txt": f"ramp {n}" for n in range(12)})
    noise_classes(ROOT / "classes", 0)
    write_flat_images()
    for layout in ("voc", "coco"):
        shutil.move(generate(Location.parse(ROOT / "scenes"), layout, 24).path, ROOT / layout)
    shutil.rmtree(ROOT / "scenes")
    timm_folder(ROOT / "vit", "vit")
    (ROOT / "sweep.yaml").write_text("grid: {optim.lr: [0.001]}")


def commands_of(commit):
    """Returns the commands that store something, and those that answer from what is stored."""
    scored, plain = (
        (*SMALL, "--backbone", "whole", "--data"),
        (*TINY[1:], WORDS, "data.dataset=plain"),
    )
    stores = {name: ("shard", name, "--name", name) for name in ("old", "new", "deep")} | {
        "plain": ("shard", "photos", "--name", "plain"),
        "filtered": ("shard", "photos", "--name", "filtered", "--min-caption-length", "10"),
        "tars": ("shard", "tars/0.tar", "--name", "tars"),
        "whole": ("pretrain", *SMALL, "--data", "plain", "--name", "whole", "probe.data=voc"),
        "mixed": (*TINY, "--data", "plain:1,tars:1", "model.objective=contrastive"),
        "on old": (*TINY, WORDS, "--data", "old"),
        "on deep": (*TINY, WORDS, "--data", "deep", "--name", "on-deep"),
        "classes": ("transfer", "imagenet", *scored, "classes", "--name", "classes"),
        "voc07": ("transfer", "voc07", *scored, "voc", "--name", "voc07"),
        "detector": ("transfer", "coco", *scored, "coco", "--name", "detector"),
        "sweep": ("sweep", "sweep.yaml", *plain, "study.tasks=[voc07]"),
        "study": ("run", *plain, "study.tasks=[voc07]", "study.baselines=[]"),
    }
    answers = {"caption": ("caption", "whole", "flat")}
    if commit != "f84167c":
        adapt = "pretrain", "--recipe", "adapt", "init.backbone=./vit", "model.width=64"
        few = "data.generated_scenes=64", "data.image_size=32", "train.steps=4"
        stores |= {
            "adapted": (*adapt, *few, "--name", "adapted"),
            "pre-norm": (*TINY, "--data", "plain", "init.backbone=./vit", "model.pre_norm=true"),
            "grown": ("shard", "new", "--extend", "plain", "--name", "grown"),
            "linear": ("transfer", "linear", *scored, "classes", "--name", "linear"),
            "few-shot": ("transfer", "few-shot", "--backbone", "adapted", "--data", "classes"),
        }
        answers |= {
            "embed": ("embed", "adapted", "flat", "--joint", "--out", "flat.parquet"),
            "search": ("search", "adapted", "a circle", "flat"),
            "search embeddings": ("search", "adapted", "a circle", "flat.parquet"),
            "caption adapted": ("caption", "adapted", "flat"),
            "classify": ("predict", "linear", "flat"),
            "classify with SVMs": ("predict", "voc07", "flat"),
            "classify with labels": ("predict", "adapted", "flat", "--labels", "circle", "square"),
            "detect": ("predict", "detector", "flat"),
        }
    return {name: (*each, "--local") for name, each in stores.items()}, answers


def start(code, program, *arguments):
    """Starts a Python program in `ROOT`, with the release's code."""
    env = os.environ | {"PYTHONPATH": str(code), "VIRTEX_STORAGE": "store"}
    env.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, "-P", "-c", program, *arguments]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)


def results_of(code, commands):
    given = [[*each, "--json"] for each in commands.values()]
    lines = start(code, _PROGRAM, json.dumps(given)).communicate()[0].splitlines()
    return dict(zip(commands, map(json.loads, lines), strict=True))


def interrupt(code):
    """Leaves an unfinished run with a checkpoint."""
    run = ROOT / "store/runs/interrupted"
    started = start(code, _PROGRAM, json.dumps([[*INTERRUPTED, WORDS, "--local"]]))
    wait_until(lambda: any(file.stat().st_size for file in run.glob("metrics.jsonl")))
    started.send_signal(signal.SIGTERM)
    assert started.wait() and any(run.glob("checkpoints/*.json"))
    assert not (run / "result.json").exists()


def pack(commit):
    """Writes the archive. Only one finished pretraining run keeps its checkpoint."""
    for run in (ROOT / "store/runs").iterdir():
        if (run / "tokenizer.model").exists() and run.name not in ("on-deep", "interrupted"):
            shutil.rmtree(run / "checkpoints", ignore_errors=True)
    for file in ROOT.rglob("*.safetensors"):
        subprocess.run(["fallocate", "--dig-holes", file], check=True)
    archive = Path(__file__).with_name(f"{commit}.tar.xz")
    options = "--sparse", "--hole-detection=raw", "--use-compress-program=xz -9"
    subprocess.run(["tar", "-c", *options, "-f", archive, "-C", ROOT, "."], check=True)


def main(commit):
    code = check_out(commit, ROOT / "code")
    write_inputs()
    stores, answers = commands_of(commit)
    results = results_of(code, stores | answers)

    interrupt(code)
    runs = [
        each["name"] for name, each in results.items() if stores.get(name, "-")[0] == "pretrain"
    ]
    recorded = {
        "commands": stores | answers | {"interrupted": (*INTERRUPTED, WORDS, "--local")},
        "results": results,
        "features": json.loads(start(code, _FEATURES, *runs).communicate()[0]),
        "status": results_of(code, {"status": ["status"]})["status"],
    }
    (ROOT / "recorded.json").write_text(json.dumps(recorded))
    shutil.move(code / "docs/architecture.md", ROOT)
    shutil.rmtree(code)
    pack(commit)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(sys.argv[1])
