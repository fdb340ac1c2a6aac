"""The baseline: the same model and optimiser as one would write them with stock PyTorch."""

import io
import json
import random
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from pipeline.config import Config, ModelConfig
from pipeline.data.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from pipeline.data.tokenizer import Tokenizer
from pipeline.train.device import Precision

PADDING = 0

PaddedBatch = list[Tensor]
"""Normalised images, the captions and the reversed captions."""


class PlainModel(nn.Module):
    def __init__(self, model: ModelConfig, vocab_size: int, max_tokens: int) -> None:
        super().__init__()
        resnet = torchvision.models.get_model(
            model.backbone, zero_init_residual=model.zero_init_residual
        )
        width = model.width
        self.backbone = nn.Sequential(*list(resnet.children())[:-2])
        self.projection = nn.Linear(resnet.fc.in_features, width)
        self.words = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_tokens, width)
        self.norm = nn.Sequential(nn.LayerNorm(width, eps=1e-8), nn.Dropout(model.dropout))
        layer = nn.TransformerDecoderLayer(
            width, width // 64, 4 * width, model.dropout, "gelu", batch_first=True
        )
        self.decoders = nn.ModuleList(nn.TransformerDecoder(layer, model.depth) for _ in range(2))
        self.output = nn.Linear(width, vocab_size)
        self.output.weight = self.words.weight
        nn.init.normal_(self.words.weight, std=model.init_std)

    def forward(self, images: Tensor, *directions: Tensor) -> Tensor:
        features, losses = self.backbone(images).flatten(2).transpose(1, 2), []
        for decoder, tokens in zip(self.decoders, directions, strict=True):
            length = tokens.shape[1]
            future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
            rows = decoder(
                self.norm(self.words(tokens) + self.positions.weight[:length]),
                self.projection(features),
                tgt_mask=future,
                tgt_key_padding_mask=tokens == PADDING,
                tgt_is_causal=True,
            )
            logits = self.output(rows)[:, :-1].flatten(0, 1)
            losses.append(F.cross_entropy(logits, tokens[:, 1:].flatten(), ignore_index=PADDING))
        return losses[0] + losses[1]


class PlainTrainer:
    def __init__(self, config: Config, precision: Precision, channels_last: bool) -> None:
        self.precision, self.optim, self.steps = precision, config.optim, 0
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.model = PlainModel(config.model, config.data.vocab_size, config.data.max_tokens)
        self.model.to(precision.device, memory_format=self.layout)  # type: ignore[call-overload]
        self.weights = list(self.model.parameters())
        self.sgd = torch.optim.SGD(
            self.weights, self.optim.lr, self.optim.momentum, weight_decay=self.optim.weight_decay
        )
        self.slow = [weight.detach().clone() for weight in self.weights]
        self.scaler = torch.amp.GradScaler(precision.device.type, enabled=precision.name == "fp16")

    def step(self, batch: PaddedBatch) -> None:
        images, *captions = (each.to(self.precision.device, non_blocking=True) for each in batch)
        with self.precision.autocast():
            loss = self.model(images.contiguous(memory_format=self.layout), *captions)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.sgd)
        nn.utils.clip_grad_norm_(self.weights, self.optim.clip_norm or torch.inf)
        self.scaler.step(self.sgd)
        self.scaler.update()
        self.sgd.zero_grad()
        self.steps += 1
        if self.steps % self.optim.lookahead_steps == 0:
            with torch.no_grad():
                for slow, weight in zip(self.slow, self.weights, strict=True):
                    weight.copy_(slow.lerp_(weight, self.optim.lookahead_alpha))


class PlainDataset(Dataset[tuple[Tensor, Tensor]]):
    """It holds the tars' bytes in memory, so it pays nothing for reading."""

    def __init__(self, shards: Path, tokenizer: Tokenizer, config: Config) -> None:
        members: dict[str, list[bytes]] = {".jpg": [], ".json": [], ".txt": []}
        for path in sorted(shards.glob("*.tar")):
            with tarfile.open(path) as tar:
                for member in tar:
                    if file := tar.extractfile(member):
                        members[Path(member.name).suffix].append(file.read())
        self.jpegs = members[".jpg"]
        self.captions = [json.loads(each)["captions"] for each in members[".json"]]
        self.tokenizer, self.data = tokenizer, config.data
        self.augment = v2.Compose(
            [
                v2.RandomResizedCrop(self.data.image_size, (self.data.min_crop_area, 1)),
                v2.RandomHorizontalFlip(self.data.flip),
                v2.ToImage(),
                v2.ToDtype(torch.float32, scale=True),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], self.data.jitter),
                v2.Normalize(IMAGENET_MEAN, IMAGENET_STD),
                v2.ToPureTensor(),
            ]
        )

    def __len__(self) -> int:
        return len(self.jpegs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        tokens = self.tokenizer.encode(random.choice(self.captions[index]), self.data.max_tokens)
        return self.augment(Image.open(io.BytesIO(self.jpegs[index]))), torch.tensor(tokens)

    def batches(self, size: int, workers: int = 0, pinned: bool = False) -> Iterator[PaddedBatch]:
        random.seed(0)  # so that every baseline pads to the same lengths
        endless = RandomSampler(self, True, 2**31, torch.Generator().manual_seed(0))
        loader = DataLoader(
            self,
            size,
            sampler=endless,
            num_workers=workers,
            collate_fn=_pad,
            pin_memory=pinned,
            multiprocessing_context="fork" if workers else None,
        )
        return iter(loader)


def _pad(samples: Sequence[tuple[Tensor, Tensor]]) -> PaddedBatch:
    images, captions = zip(*samples, strict=True)
    directions = list(captions), [caption.flip(0) for caption in captions]
    return [
        torch.utils.data.default_collate(list(images)),
        *(nn.utils.rnn.pad_sequence(each, True, PADDING) for each in directions),
    ]
