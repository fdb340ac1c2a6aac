from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from pipeline.errors import DamagedError, UsageError
from pipeline.io.storage import Location
from pipeline.model.text_encoder import TextEncoder, TextEncoderSource
from tests.support.text_encoders import text_encoder_folder

TEXTS = ["a red circle", "square", "a photo of a blue square", "square"]


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_a_stored_encoder_gives_the_vectors_of_transformers(tmp_path, pooling):
    from tokenizers import Tokenizer
    from transformers import AutoModel

    text_encoder_folder(tmp_path, pooling)
    model, tokenizer = (
        AutoModel.from_pretrained(tmp_path),
        Tokenizer.from_file(f"{tmp_path}/tokenizer.json"),
    )
    tokenizer.no_padding(), tokenizer.no_truncation()
    rows = [model(torch.tensor([tokenizer.encode(text).ids]))[0][0] for text in TEXTS]
    expected = torch.stack([each[0] if pooling == "cls_token" else each.mean(0) for each in rows])

    TextEncoderSource.find(str(tmp_path)).load().save(file := Location.parse(tmp_path / "stored"))
    found = TextEncoder.read(file).embed(TEXTS)
    torch.testing.assert_close(found, F.normalize(expected), atol=3e-3, rtol=0)  # stored in bf16
    assert str(tmp_path).encode() not in file.read_bytes()

    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DamagedError):
        TextEncoder.read(file)


def test_several_models_are_joined_in_their_order(tmp_path):
    folders = [str(tmp_path / pooling) for pooling in ("mean_tokens", "cls_token")]
    for folder in map(Path, folders):
        text_encoder_folder(folder, folder.name)
    TextEncoderSource.find(", ".join(folders)).load().save(file := Location.parse(tmp_path / "f"))
    alone = [TextEncoderSource.find(folder).load().embed(TEXTS) for folder in folders]
    joined = TextEncoder.read(file).embed(TEXTS)
    torch.testing.assert_close(joined, torch.cat(alone, 1), atol=1e-2, rtol=0)


def test_a_folder_is_identified_by_its_files_wherever_it_lies(tmp_path):
    text_encoder_folder(first := tmp_path / "first")
    before = TextEncoderSource.find(str(first)).identity
    moved = first.rename(tmp_path / "moved")
    assert TextEncoderSource.find(str(moved)).identity == before
    (moved / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert TextEncoderSource.find(str(moved)).identity != before
    assert TextEncoderSource.find(str(moved)).load().members[0].pooling == "cls"


def lose_a_tensor(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors["embeddings.word_embeddings.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda folder: text_encoder_folder(folder, "lasttoken"), "lasttoken"),
        (lose_a_tensor, "word_embeddings"),
    ],
)
def test_an_unusable_encoder_is_refused_with_the_cause(tmp_path, damage, cause):
    text_encoder_folder(tmp_path)
    damage(tmp_path)
    with pytest.raises(UsageError, match=rf"adapt.text_encoder.*{cause}"):
        TextEncoderSource.find(str(tmp_path)).load()
