from dataclasses import replace

import pytest
import torch

from pipeline.data.images.augment import network_input
from pipeline.data.shards.manifest import all_datasets
from pipeline.data.tokenizer import Tokenizer
from pipeline.io.storage import Location
from pipeline.pretrain.task import Pretraining
from pipeline.pretrain.validation import right_picks
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.train.corpus import open_corpus
from pipeline.train.world import World


@pytest.fixture
def pretraining(pretrained):
    def build(keep=None, **settings):
        config = resolve(read_recipe("smoke"), {"train.precision": "fp32"} | settings)
        datasets = all_datasets(Location.parse(pretrained.storage))
        corpus = open_corpus(next(d for d in datasets if "scenes-64" in d.name), config)
        corpus = replace(corpus, val=corpus.val.slice(*keep)) if keep else corpus
        tokenizer = Tokenizer((pretrained.storage / "runs/base/tokenizer.model").read_bytes())
        built = Pretraining(corpus, tokenizer, config, World.single_process())
        built.model.eval()
        return built

    return build


@torch.no_grad()
def test_validation_counts_each_image_once_in_any_chunks(pretraining):
    whole = pretraining((0, 11))
    batch = whole.validation.batch(range(11))
    expected = float(sum(whole.model(batch).values()) / batch["count"])
    for size in (1, 3, 4, 32):
        found = pretraining((0, 11), **{"train.device_batch_size": size}).validation.metrics()
        assert found["val_loss"] == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_retrieval_is_the_share_of_captions_likeliest_under_their_own_image(pretraining):
    ten = pretraining((0, 10))
    batch, model = ten.validation.batch(range(10)), ten.model
    features = model.backbone(network_input(batch))
    table = torch.stack([model.match(image.expand(10, -1, -1, -1), batch) for image in features])
    expected = 10 * int((table.argmax(0) == torch.arange(10)).sum())
    assert ten.validation.metrics()["val_retrieval"] == pytest.approx(expected)
    assert "val_retrieval" not in pretraining((0, 9)).validation.metrics()


def test_a_tie_counts_as_a_guess_and_a_score_that_is_no_number_as_wrong():
    by_caption = torch.tensor([[3, 1, 2], [1, 3, 2], [2, 2, 1], [2, 2, 2], [torch.nan, 1, 1]])
    assert right_picks(by_caption.T) == pytest.approx(1 + 0 + 1 / 2 + 1 / 3 + 0)


def test_a_samples_view_and_caption_do_not_depend_on_its_rank(pretraining):
    augmented = {"data.flip": 0.5, "data.jitter": 0.8}
    whole = pretraining(**augmented).batch(11, range(8))
    parts = [pretraining(**augmented).batch(11, slots) for slots in (range(3), range(3, 8))]
    for name in ("pixels", "jitter", "forwards_inputs", "backwards_targets"):
        assert torch.equal(torch.cat([part[name] for part in parts]), whole[name])


def test_the_early_steps_see_smaller_images(pretraining):
    growing = pretraining(**{"data.early_scale": 0.75, "train.steps": 10})
    sides = [growing.batch(step, range(1))["pixels"].shape[1] for step in range(10)]
    assert sides == [48] * 6 + [64] * 4
    assert growing.validation.batch(range(1))["pixels"].shape[1] == 64
