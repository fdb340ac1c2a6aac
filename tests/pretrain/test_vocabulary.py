import pytest

from pipeline.data.sources import caption_folders
from pipeline.data.tokenizer import Tokenizer, normalise
from pipeline.pretrain.vocabulary import is_respelled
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


def shard_captions(shard, folder, captions):
    files = {f"{n}.jpg": picture(n) for n in range(len(captions))}
    assert shard(write_files(folder, files | {f"{n}.txt": c for n, c in enumerate(captions)})).json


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


def test_the_setting_keeps_text_and_a_run_without_it_warns(virtex, shard, tmp_path):
    def decoded(name):
        tokenizer = Tokenizer((virtex.storage / f"runs/{name}/tokenizer.model").read_bytes())
        return [tokenizer.decode(tokenizer.encode(caption, 30)) for caption in CAPTIONS]

    shard_captions(shard, tmp_path / "photos", CAPTIONS * 4)
    said = pretrain(virtex, "stripped").err
    assert "changes the spelling of 100%" in said and "data.keep_text=true" in said
    assert decoded("stripped") == ["con bo", "qua bo", "5 mω", "5 mω"]
    assert "keep_text" not in pretrain(virtex, "kept", "data.keep_text=true").err
    said = pretrain(virtex, "continued", "init.run=kept").err
    assert "data.keep_text=false has no effect" in said and "spelling" not in said
    assert decoded("kept") == decoded("continued") == CAPTIONS


@pytest.fixture
def shard_invisible(shard, tmp_path, monkeypatch):
    """Shards as the first release did, which stored invisible captions."""
    monkeypatch.setattr(caption_folders, "has_visible_text", normalise)
    return lambda captions: shard_captions(shard, tmp_path / "photos", captions)


def test_a_stored_dataset_of_invisible_captions_is_refused(virtex, shard_invisible):
    shard_invisible(["\u200b"] * 4)
    assert "they are all invisible" in pretrain(virtex, "r").refusal


@pytest.mark.parametrize("objective", ["bicaptioning", "masked_lm", "token_classification"])
def test_some_invisible_captions_train_with_a_warning(virtex, shard_invisible, objective):
    shard_invisible(["\u200b"] * 6 + ["a dog"] * 2)
    finished = pretrain(virtex, "r", f"model.objective={objective}")
    assert finished.json["step"] == 1 and "only invisible characters" in finished.err
