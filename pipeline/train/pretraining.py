"""Pretraining as a task for the loop: its batches and its validation loss."""

import math
from collections.abc import Sequence

import torch

from pipeline.config import Config
from pipeline.data.augment import centre_view, random_view, swap_sides
from pipeline.data.order import share
from pipeline.data.pixels import network_input, stack_views
from pipeline.data.seeds import generator, seed_for
from pipeline.data.shards.reader import Reader, TrainingReader
from pipeline.data.tokenizer import Tokenizer
from pipeline.model.objectives import objective_named
from pipeline.model.objectives.base import Example, Vocabulary
from pipeline.train.corpus import Corpus
from pipeline.train.loader import Batch, load_ahead, to_device
from pipeline.train.precision import choose_precision
from pipeline.train.task import Evaluation, Metrics, Task
from pipeline.train.world import World


class Pretraining:
    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, config: Config, world: World) -> None:
        self.corpus, self.tokenizer, self.config, self.world = corpus, tokenizer, config, world
        self.train = TrainingReader(corpus.train, config)
        self.val = Reader(corpus.val, config.data)
        torch.manual_seed(seed_for("weights", config.train.seed))
        vocabulary = Vocabulary(len(tokenizer), config.data.max_tokens, len(corpus.train.classes))
        self.model = objective_named(config.model.objective)(config.model, vocabulary)

    def task(self, more_evaluations: Sequence[Evaluation] = ()) -> Task:
        return Task(
            self.model,
            self.batch,
            self.config.train.total_steps(len(self.corpus.train)),
            [
                Evaluation(lambda _: self.validate(), self.config.train.eval_every),
                *more_evaluations,
            ],
            self.model.undecayed(),
            self.train.prefetch,
        )

    def batch(self, step: int, slots: range) -> Batch:
        data, views, examples = self.config.data, [], []
        for pick, sample in self.train.samples(step, slots):
            random = generator("sample", self.config.train.seed, pick.epoch, pick.sample)
            views.append(random_view(sample.image, data, random))
            captions = sample.captions[: data.captions_per_image]
            caption = captions[random.integers(len(captions))]
            caption = swap_sides(caption) if views[-1].flipped else caption
            tokens = self.tokenizer.encode(caption, data.max_tokens)
            examples.append(Example(tokens, random, sample.labels))
        targets = self.model.targets(examples, bucketed=self.config.train.compile)
        return stack_views(views, jitter=data.jitter > 0) | targets

    def validate(self) -> Metrics:
        """Each image once, with its first caption. The chunks do not depend on the workers.

        `val_loss_shuffled` gives each caption another image of its chunk. The gap between the two
        losses is what the model gets from the pixels.
        """
        images, world = len(self.corpus.val), self.world
        chunks = math.ceil(images / max(2, self.config.train.device_batch_size))
        own = [share(images, chunks, chunk) for chunk in world.share_of(chunks)]
        precision = choose_precision(self.config.train.precision, world.device)
        sums = torch.zeros(3, dtype=torch.float64, device=world.device)
        for batch in load_ahead(self._val_batch, own, world, self.config.data.loader_workers):
            batch = to_device(batch, world.device)
            with precision.autocast():
                features = self.model.backbone(network_input(batch))
                for place, seen in enumerate((features, features.roll(1, dims=0))):
                    sums[place] += sum(self.model.losses(seen, batch).values())
            sums[2] += batch["count"]
        right, shuffled, count = map(sum, zip(*world.gather(sums.tolist()), strict=True))
        sums_by_name = {"val_loss": right} | ({"val_loss_shuffled": shuffled} if images > 1 else {})
        return {name: total / max(count, 1) for name, total in sums_by_name.items()}

    def _val_batch(self, positions: range) -> Batch:
        data, views, examples = self.config.data, [], []
        for position in positions:
            sample = self.val[position]
            views.append(centre_view(sample.image, data))
            tokens = self.tokenizer.encode(sample.captions[0], data.max_tokens)
            examples.append(Example(tokens, generator("validation", position), sample.labels))
        return stack_views(views) | self.model.targets(examples)
