"""Adaptation's part of a training step: its inputs, and the backbone's pass with its losses.

The frozen layers run once for each image. Their output is cached if the images are not augmented
and it fits `adapt.cache_gb`. Otherwise the starting and the trained backbone share it in each step.
"""

import logging
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.config import Config
from pipeline.data.content import ImageFiles
from pipeline.data.images.augment import View, centre_view, stack_views
from pipeline.data.images.training_views import Augmented, sample_generator, training_views
from pipeline.data.seeds import generator
from pipeline.data.shards.reader import DecodedSample
from pipeline.data.shards.training_reader import TrainingReader
from pipeline.errors import UsageError
from pipeline.io.progress import progress_bar
from pipeline.model.alignment import Alignment
from pipeline.model.backbone import Backbone
from pipeline.model.frozen_layers import Split, split_alike, thinned_tokens
from pipeline.pretrain.anchors import IMAGES_PER_ANCHOR, Anchors
from pipeline.pretrain.sample import CentreCrops, Sample, batch_images, count_words
from pipeline.tasks.features import join_shares, require_unchanged
from pipeline.train.device import choose_precision, without_tf32
from pipeline.train.loader import Batch, load_batches, to_device
from pipeline.train.world import World

log = logging.getLogger(__name__)

DISTILL_SCALE = 2.0
"""The anchors' weight beside the alignment loss, for each unit of `model.distill`."""
_NO_VIEW = View(np.zeros(0))


@dataclass(frozen=True)
class Encoded:
    """What the starting backbone makes of some images. It is in the host's memory."""

    hidden: Tensor
    """The frozen layers' output; empty if it is not cached."""
    pooled: Tensor
    samples: list[DecodedSample[None]] = field(default_factory=list)


class Adaptation:
    """Trains a backbone towards `Alignment`'s targets, and keeps its features on the anchors."""

    def __init__(
        self,
        backbone: Backbone,
        teacher: Backbone,
        reader: TrainingReader,
        sample: Sample,
        kept: ImageFiles | None,
        steps: int,
        config: Config,
        world: World,
    ) -> None:
        """Runs the starting backbone, `teacher`, over the images. Every rank calls this."""
        self.reader, self.sample, self.config, self.world = reader, sample, config, world
        self.precision = choose_precision(config.train.precision, world.device)
        image_bytes = self._split(backbone, teacher)

        train = [each.subset for each in reader.readers]
        images = sum(map(len, train))
        is_whole = images == sample.fitted
        needed = image_bytes * (len(sample) + (0 if is_whole else images))
        self.caches = not config.data.augments and needed <= config.adapt.cache_gb * 1e9
        if world.is_rank_zero and not (self.caches or config.data.augments):
            log.info(
                "The frozen layers run in every step: their output takes %.3g GB, which is more "
                "than adapt.cache_gb.",
                needed / 1e9,
            )
        self.of_sample = self.of_train = self._encode(
            CentreCrops(sample.subsets, config), len(sample), "your images", self.caches
        )
        if self.caches and not is_whole:
            self.of_train = self._encode(CentreCrops(train, config), images, "all images", True)
        if not self.of_sample.pooled.isfinite().all():
            raise UsageError(
                "The starting backbone's features are not finite. Give another init.backbone or, "
                "if this is in fp16, set train.precision=fp32."
            )
        self.anchors = None
        if config.model.distill:
            self.anchors = Anchors.of(kept, steps, image_bytes, config)
            self.of_anchors = self._encode(self.anchors, self.anchors.images, "the anchors", True)
            self.anchor_mean = self.of_anchors.pooled.mean(0).to(world.device)
            if kept:
                require_unchanged(kept, world)

        alignment = None
        if world.is_rank_zero:
            words = sample.tf_idf.vectors(sample.word_counts[: sample.fitted])
            alignment = Alignment(self.of_sample.pooled[: sample.fitted], words)
        alignment = world.broadcast(alignment)
        assert alignment
        self.alignment = alignment.to(world.device)

    def inputs(self, step: int, slots: range) -> tuple[list[Augmented], Batch]:
        """Returns the samples at these positions of a step's batch, and the input of `forward`."""
        data, seed = self.config.data, self.config.train.seed
        if self.caches:
            picks = [pick for _, pick in self.reader.picks(step, slots)]
            rows, stored = [pick.sample for pick in picks], self.of_train
            samples = [
                (stored.samples[pick.sample].with_image(_NO_VIEW), sample_generator(seed, pick))
                for pick in picks
            ]
            batch = {"adapt_hidden": stored.hidden[rows], "adapt_start": stored.pooled[rows]}
        else:
            samples = self._views(step, slots)
            batch = stack_views([sample.image for sample, _ in samples], jitter=data.jitter > 0)
        counts = [count_words(each.captions[: data.captions_per_image]) for each, _ in samples]
        batch["adapt_words"] = self.sample.tf_idf.vectors(counts)

        if self.anchors:
            randoms = (generator("anchor", seed, step, slot) for slot in slots[::IMAGES_PER_ANCHOR])
            rows = list(map(self.anchors.draw, randoms))
            batch["adapt_anchor_hidden"] = self.of_anchors.hidden[rows]
            batch["adapt_anchor_start"] = self.of_anchors.pooled[rows]
        if self.tokens:
            prefix, patches, kept = self.tokens
            randoms = (generator("tokens", seed, step, slot) for slot in slots)
            drawn = (prefix + random.permutation(patches)[:kept] for random in randoms)
            batch["adapt_kept_tokens"] = torch.tensor(
                np.array([[*range(prefix), *n] for n in drawn])
            )
        return samples, batch

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns a batch's grids and pooled features, and the mean of each loss."""
        if "adapt_hidden" in batch:
            hidden, start = batch["adapt_hidden"], batch["adapt_start"]
        else:
            hidden, start = self._run_teacher(batch)
        config = self.config
        if self.tokens:
            hidden = hidden.take_along_dim(batch["adapt_kept_tokens"][..., None], 1)
        grid, pooled = self._run_student(hidden)
        with torch.autocast(pooled.device.type, enabled=False):
            losses = {"align": self.alignment(pooled.float(), start, batch["adapt_words"])}
        if self.anchors:  # with all their tokens, as the starting backbone saw them
            moved = self._run_student(batch["adapt_anchor_hidden"])[1].float() - self.anchor_mean
            distance = 1 - F.cosine_similarity(
                moved, batch["adapt_anchor_start"] - self.anchor_mean
            )
            losses["distill"] = DISTILL_SCALE * config.model.distill * distance.mean()
        return grid, pooled, {name: config.adapt.align * loss for name, loss in losses.items()}

    def start_features(self) -> Tensor:
        """Returns the sample's unit features for the starting backbone."""
        return F.normalize(self.of_sample.pooled).to(self.world.device)

    @torch.no_grad()
    def sample_features(self) -> Tensor:
        """Returns the sample's unit features for the trained backbone. Every rank calls this."""
        config, world, backbone = self.config, self.world, self.student.backbone
        if not self.caches:
            return self.sample.features(backbone, config, world)
        own = [torch.zeros(0, backbone.pooled_channels, device=world.device)]
        for rows in world.batches_of(len(self.sample), batch_images(config)):
            hidden = self.of_sample.hidden[rows.start : rows.stop].to(world.device)
            with self.precision.autocast():
                own.append(self.student.rest(hidden, config.data.image_size)[1].float())
        return F.normalize(join_shares(torch.cat(own), world))

    def _split(self, backbone: Backbone, teacher: Backbone) -> int:
        """Splits both backbones after the frozen layers. Returns the bytes of one image there."""
        size, seeded = self.config.data.image_size, torch.Generator().manual_seed(0)
        images = torch.randn(2, 3, size, size, generator=seeded).to(self.world.device)
        self.teacher, self.student = Split(teacher, None), Split(backbone.eval(), None)
        with without_tf32():
            if not self.config.train.activation_checkpointing:  # it would run the cut again
                self.teacher, self.student = split_alike(teacher, backbone, images)
            self.tokens = thinned_tokens(self.student, images)
        with torch.no_grad():
            return self.teacher.whole(images)[0][0].numel() * self.precision.dtype.itemsize

    @torch.no_grad()
    def _run_teacher(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the frozen layers' output and the starting features of a batch's pixels."""
        hidden, pooled = self.teacher.whole(self.teacher.backbone.normalise(batch))
        return hidden.to(self.precision.dtype), pooled.float()

    def _run_student(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the trained layers' grids and pooled features, for a backward pass.

        On a CPU in bf16, flash attention's backward pass takes twice as long as the plain one.
        """
        is_slow = (hidden.device.type, self.precision.name) == ("cpu", "bf16")
        is_slow &= not self.config.train.activation_checkpointing  # it would recompute the other
        with sdpa_kernel(SDPBackend.MATH) if is_slow else nullcontext():
            return self.student.rest(hidden, self.config.data.image_size)

    def _views(self, step: int, slots: range) -> list[Augmented]:
        """Returns the decoded samples at these positions: augmented, or else their centre crops."""
        data, seed = self.config.data, self.config.train.seed
        if data.augments:
            return training_views(self.reader, step, slots, data, seed)
        return [
            (sample.with_image(centre_view(sample.image, data)), sample_generator(seed, pick))
            for pick, sample in self.reader.samples(step, slots)
        ]

    def _encode(
        self, batches: CentreCrops | Anchors, images: int, what: str, keep_hidden: bool
    ) -> Encoded:
        """Runs the starting backbone over the batches. The ranks take turns, and all get all."""
        world, found, done = self.world, None, 0
        own = range(world.rank, len(batches), world.size)
        loaded = load_batches(batches.batch, own, world, self.config.data.loader_workers)
        shown = progress_bar(f"Reading {what}", images) if world.is_rank_zero else nullcontext(int)
        with shown as advance, closing(loaded):
            for _ in range(0, len(batches), world.size):
                part = None
                if batch := next(loaded, None):
                    with self.precision.autocast():
                        hidden, pooled = self._run_teacher(to_device(batch, world.device))
                    hidden = hidden if keep_hidden else hidden.new_zeros(len(hidden), 0)
                    part = Encoded(hidden.cpu(), pooled.cpu(), batch.get("samples", []))
                for each in filter(None, world.gather(part)):
                    found = found or Encoded(
                        _rows_like(each.hidden, images), _rows_like(each.pooled, images)
                    )
                    rows = slice(done, done := done + len(each.pooled))
                    found.hidden[rows], found.pooled[rows] = each.hidden, each.pooled
                    found.samples.extend(each.samples)
                    advance(len(each.pooled))
        assert found
        return found


def _rows_like(batch: Tensor, rows: int) -> Tensor:
    """Returns an empty tensor like a batch, in its memory layout, but with so many rows."""
    is_last = batch.ndim == 4 and batch.stride(1) == 1
    layout = torch.channels_last if is_last else torch.contiguous_format
    return torch.empty(rows, *batch.shape[1:], dtype=batch.dtype, memory_format=layout)
