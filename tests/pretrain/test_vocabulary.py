import pytest

from pipeline.data.sources import caption_folders
from pipeline.data.tokenizer import Tokenizer, normalise
from pipeline.pretrain.vocabulary import is_respelled
from tests.support.command import names_all
from tests.support.runs import folder
from tests.support.sources import picture, write_files

pytestmark = pytest.mark.usefixtures("untracked")

CAPTIONS = ["con bò", "quả bơ", "5 MΩ", "5 mΩ"]


@pytest.mark.parametrize("caption", [*CAPTIONS, "20 m²", "мой дом", "pH 7", "\uff34\uff36"])
def test_lost_marks_and_meaningful_capitals_are_a_change_of_spelling(caption):
    assert is_respelled(caption)


@pytest.mark.parametrize(
    "caption",
    [
        "A dog. It's in New York\u2026",
        "TWO TVs",
        "A T-Shirt",
        "Дом",
        "검은 개",
        "犬が走る\uff01",
        "एक कुत्ता",
    ],
)
def test_ordinary_capitals_and_other_scripts_are_not(caption):
    assert not is_respelled(caption)


def shard_captions(shard, root, captions):
    files = {f"{n}.jpg": picture(n) for n in range(len(captions))}
    assert shard(write_files(root, files | {f"{n}.txt": c for n, c in enumerate(captions)})).json


def pretrain(virtex, name, *settings):
    quick = "train.steps=1", "data.image_size=32", "caption.previews=0"
    return virtex(
        "pretrain",
        "--recipe",
        "smoke",
        "--data",
        "d",
        "--local",
        "--json",
        "--name",
        name,
        *quick,
        *settings,
    )


def test_text_stays_as_written_unless_the_papers_rule_is_asked_for(virtex, shard, tmp_path):
    def decoded(name):
        tokenizer = Tokenizer((virtex.storage / f"runs/{name}/tokenizer.model").read_bytes())
        return [tokenizer.decode(tokenizer.encode(caption, 30)) for caption in CAPTIONS]

    shard_captions(shard, tmp_path / "photos", CAPTIONS * 4)
    said = pretrain(virtex, "stripped", "data.keep_text=false").err
    assert "100%" in said and "data.keep_text=true" in said
    assert decoded("stripped") == ["con bo", "qua bo", "5 mω", "5 mω"]
    assert "keep_text" not in pretrain(virtex, "kept").err
    said = pretrain(virtex, "continued", "init.run=kept", "data.keep_text=false").err
    assert "data.keep_text=false" in said and "100%" not in said
    assert decoded("kept") == decoded("continued") == CAPTIONS


def test_the_length_fits_the_captions(virtex, shard, tmp_path):
    long = " ".join(f"Wörd{n}" for n in range(70))
    shard_captions(shard, tmp_path / "photos", ["A dog"] * 6 + [long] * 2)
    result, run = pretrain(virtex, "r").json, folder(virtex, "r")
    needed = len(Tokenizer(run.tokenizer.read_bytes()).encode(long, 1024))
    assert run.record().settings["data.max_tokens"] == needed > 70
    assert pretrain(virtex, "r").json == result
    assert pretrain(virtex, "more", "init.continue_run=r").json
    assert folder(virtex, "more").record().settings["data.max_tokens"] == needed


SIDED = "The train has left the station", "Une tasse à gauche", "Кот слева", "左边的狗", "A dog"


@pytest.mark.parametrize("recipe", ["fast", "adapt", "web", "smoke", "demo", "paper"])
def test_only_the_papers_augmentation_makes_captions_false(virtex, shard, tmp_path, recipe):
    def samples(*settings):
        small = "model.backbone=resnet18", "data.image_size=32", "--out", tmp_path, "--json"
        return virtex("inspect", "d", "--recipe", recipe, *small, *settings).json["samples"]

    shard_captions(shard, tmp_path / "photos", SIDED * 10)
    shown = samples()
    assert any(each["flipped"] or each["jittered"] for each in shown) == (recipe == "paper")
    assert ({"".join(each["tokens"][1:-1]) for each in shown} == set(SIDED)) == (recipe != "paper")
    flipped = {each["caption"] for each in samples("data.flip=1") if each["flipped"]}
    papers = {"The train has right the station", *SIDED[1:]}
    assert flipped == (papers if recipe == "paper" else {"A dog"})


@pytest.fixture
def shard_invisible(shard, tmp_path, monkeypatch):
    """Shards as the first release did, which stored invisible captions."""
    monkeypatch.setattr(caption_folders, "has_visible_text", normalise)
    return lambda captions: shard_captions(shard, tmp_path / "photos", captions)


def test_a_stored_dataset_of_invisible_captions_is_refused(virtex, shard_invisible):
    shard_invisible(["\u200b"] * 4)
    assert "--name" in pretrain(virtex, "r").refusal


@pytest.mark.parametrize("objective", ["bicaptioning", "masked_lm", "token_classification"])
def test_some_invisible_captions_train_with_a_warning(virtex, shard_invisible, objective):
    shard_invisible(["\u200b"] * 6 + ["a dog"] * 2)
    finished = pretrain(virtex, "r", f"model.objective={objective}")
    assert finished.json["step"] == 1 and names_all(finished.err, "Warning", "--name")
