from mlflow import MlflowClient
from PIL import Image

from pipeline.io.storage import Location
from tests.support.command import names_all

SHORT = (
    "pretrain",
    "--recipe",
    "smoke",
    "--local",
    "--json",
    "train.steps=4",
    "train.eval_every=2",
)


def test_previews_reach_mlflow_and_leave_training_as_it_was(virtex):
    shown = virtex(*SHORT, "--name", "shown", "caption.previews=2").json
    plain = virtex(*SHORT, "--name", "plain", "caption.previews=0").json
    runs = virtex.storage / "runs"

    names = {
        f"step-000000{step}-{name}"
        for step in (2, 4)
        for name in ("attention-1.png", "attention-2.png", "captions.txt")
    }
    sent = MlflowClient().list_artifacts(shown["mlflow_run_id"], "pictures")
    assert {file.path.removeprefix("pictures/") for file in sent} == names
    text = (runs / "shown/pictures/step-0000004-captions.txt").read_text()
    assert text.count("model: ") == text.count("reference: A ") == 2
    assert Image.open(runs / "shown/pictures/step-0000004-attention-2.png").width > 448

    assert not (runs / "plain/pictures").exists()
    assert shown["metrics"] == plain["metrics"]
    weights = [(runs / name / "model.safetensors").read_bytes() for name in ("shown", "plain")]
    assert weights[0] == weights[1]


def test_a_preview_that_cannot_be_stored_does_not_end_the_run(virtex, monkeypatch):
    write = Location.write_bytes

    def failing(self, content):
        if "/pictures/" in self.path:
            raise ConnectionError("the storage is away")
        write(self, content)

    monkeypatch.setattr(Location, "write_bytes", failing)
    finished = virtex(*SHORT)
    assert finished.json["step"] == 4
    assert names_all(finished.err, "Warning", "previews", 2)
