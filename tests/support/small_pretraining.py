"""The real pretraining task, with small models, on the scenes of the `pretrained` fixture."""

from pipeline.data.shards.manifest import all_datasets
from pipeline.data.tokenizer import Tokenizer
from pipeline.io.storage import Location
from pipeline.pretrain.task import Pretraining
from pipeline.recipes.files import read_recipe
from pipeline.recipes.resolve import resolve
from pipeline.train.corpus import open_corpus
from pipeline.train.world import World

SMALL = {
    "model.backbone": "timm:test_resnet",
    "model.width": 64,
    "model.depth": 1,
    "data.image_size": 32,
    "data.max_tokens": 16,
    "train.steps": 4,
    "train.batch_size": 8,
    "train.device_batch_size": 4,
    "train.precision": "fp32",
}
SMALL_VIT = {"model.backbone": "timm:vit_base_patch16_siglip_gap_224"} | {
    f"model.backbone_args.{name}": value
    for name, value in {
        "depth": 1,
        "embed_dim": 32,
        "num_heads": 2,
        "img_size": 32,
        "patch_size": 8,
    }.items()
}
ADAPTED_VIT = SMALL_VIT | {"model.backbone_args.depth": 3, "data.image_size": 48}
SMALL_WEB = SMALL_VIT | {"train.loss_chunk": 40}


def small_pretraining(pretrained, recipe="paper", settings=(), world=None):
    config = resolve(read_recipe(recipe), SMALL | dict(settings))
    datasets = all_datasets(Location.parse(pretrained.storage))
    corpus = open_corpus(next(d for d in datasets if "scenes-64" in d.name), config)
    tokenizer = Tokenizer((pretrained.storage / "runs/base/tokenizer.model").read_bytes())
    return Pretraining(corpus, tokenizer, config, world or World.single_process())
