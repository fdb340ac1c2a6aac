"""The settings that make the two trainers comparable: one ViT, decoder size, tokenizer and data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VIT, PATCH, MAX_TOKENS, DROPPED = "vit_base_patch16_siglip_gap_224", 16, 64, 0.65
STEPS = 10_000
"""The length of each run. It is stopped long before its first validation or checkpoint."""
_PAD, _START, _END, _UNKNOWN = _SPECIAL_TOKENS = "<pad>", "<s>", "</s>", "<unk>"


@dataclass(frozen=True)
class Size:
    """The size of both models. The decoder has the ViT's width and half of its layers."""

    width: int
    vit_depth: int
    vocabulary: int
    batch: int

    def vit_arguments(self, pixels: int) -> dict[str, int]:
        """Returns timm's arguments for the ViT."""
        shape = {"embed_dim": self.width, "depth": self.vit_depth, "num_heads": self.width // 64}
        return shape | {"img_size": pixels}


FULL = Size(width=768, vit_depth=12, vocabulary=32_000, batch=16)
REDUCED = Size(width=192, vit_depth=12, vocabulary=8_000, batch=16)
"""A quarter of the width and of the vocabulary, so that the output layer keeps its share."""
TINY = Size(width=64, vit_depth=2, vocabulary=4_000, batch=2)


@dataclass(frozen=True)
class Web:
    """Our `web` recipe at one image size."""

    pixels: int
    drops_tokens: bool = True

    def __str__(self) -> str:
        return f"web, {self.pixels} px{'' if self.drops_tokens else ', no token dropping'}"

    def settings(self, size: Size, tokenizer: Path) -> dict[str, Any]:
        """Returns the settings that differ from the recipe."""
        vit = size.vit_arguments(self.pixels)
        return {
            "data.min_crop_area": 0.4,
            "model.backbone": f"timm:{VIT}",
            **{f"model.backbone_args.{name}": value for name, value in vit.items()},
            "model.width": size.width,
            "model.depth": size.vit_depth // 2,
            "model.drop_visual_tokens": DROPPED if self.drops_tokens else 0,
            "data.tokenizer": str(tokenizer / "tokenizer.json"),
            "data.max_tokens": MAX_TOKENS,
            "data.image_size": self.pixels,
            "data.early_scale": 1,
            "data.loader_workers": 1,
            "train.steps": STEPS,
            "train.batch_size": size.batch,
            "train.device_batch_size": size.batch,
            "train.precision": "fp32",
            "train.activation_checkpointing": False,
        }


@dataclass(frozen=True)
class Coca:
    """open_clip's CoCa at one image size.

    Its own configs pad every caption to the limit, and pool the image into 256 tokens. A `trimmed`
    one pads to the batch's longest caption, and pools into as many tokens as our decoder sees.
    """

    pixels: int
    trimmed: bool = False

    def __str__(self) -> str:
        return f"CoCa, {self.pixels} px{', trimmed' if self.trimmed else ''}"

    def model_config(self, size: Size, tokenizer: Path) -> dict[str, Any]:
        """Returns the model in open_clip's format. As there, both text stacks have one depth."""
        heads, kept = size.width // 64, round((1 - DROPPED) * (self.pixels // PATCH) ** 2)
        text = {"context_length": MAX_TOKENS, "vocab_size": size.vocabulary, "width": size.width}
        text |= {"heads": heads, "layers": size.vit_depth // 2}
        return {
            "embed_dim": size.width,
            "custom_text": True,
            "vision_cfg": {
                "image_size": self.pixels,
                "timm_model_name": VIT,
                "timm_model_kwargs": size.vit_arguments(self.pixels),
                "output_tokens": True,
                "attentional_pool": "cascade",
                "attn_pooler_heads": heads,
                "attn_pooler_queries": kept if self.trimmed else 256,
            },
            "text_cfg": {
                **text,
                "hf_tokenizer_name": str(tokenizer),
                "variable_text": self.trimmed,
                "embed_cls": True,
                "correct_cls_mask": True,
                "output_tokens": True,
            },
            "multimodal_cfg": text,
        }

    def arguments(self, size: Size, tars: str) -> list[str]:
        """Returns the arguments of open_clip's trainer, with the recipe's crops and optimiser."""
        fixed = (
            "--dataset-type webdataset --dataset-resampled --epochs 1 --workers 1 --device cpu "
            "--precision fp32 --lr 0.001 --beta2 0.95 --wd 0.2 --grad-clip-norm 1 "
            "--opt-kwargs fused=True --aug-cfg scale=(0.4,1.0) --image-interpolation bilinear"
        )
        counts = f"--batch-size {size.batch} --train-num-samples {size.batch * STEPS}"
        return ["--train-data", tars, *counts.split(), *fixed.split()]


def write_tokenizer(folder: Path, captions: Iterable[str], size: Size) -> Path:
    """Writes a Hugging Face tokenizer with a token for each common word, and returns its folder.

    A few hundred captions cannot fill the vocabulary, so unused tokens make up its size.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

    tokenizer = Tokenizer(models.WordLevel(unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(
        vocab_size=size.vocabulary, special_tokens=list(_SPECIAL_TOKENS), show_progress=False
    )
    tokenizer.train_from_iterator(captions, trainer)
    words = tokenizer.get_vocab()
    unused = {f"unused{number}": number for number in range(len(words), size.vocabulary)}
    tokenizer.model = models.WordLevel(words | unused, _UNKNOWN)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START} $A {_END}", special_tokens=[(_START, words[_START]), (_END, words[_END])]
    )
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = dict(
        zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL_TOKENS, strict=True)
    )
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **roles}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
