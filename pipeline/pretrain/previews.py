"""Stores a few validation captions and attention maps during pretraining."""

import logging
from contextlib import suppress

import torch

from pipeline.config import Config
from pipeline.data.images.augment import centre_view, stack_views
from pipeline.data.shards.reader import Reader
from pipeline.data.tokenizer import Tokenizer
from pipeline.inference.attention import attention_picture, words_of
from pipeline.inference.captioner import Captioner, DivergedError, Search
from pipeline.model.objectives.base import Objective
from pipeline.model.objectives.bicaptioning import Bicaptioning
from pipeline.runs.folder import RunFolder
from pipeline.train.task import Evaluation, Metrics
from pipeline.train.world import World

log = logging.getLogger(__name__)


def previews(
    model: Objective,
    tokenizer: Tokenizer,
    val: Reader,
    config: Config,
    run: RunFolder,
    world: World,
) -> list[Evaluation]:
    """Returns the evaluation that stores the previews; none if the model cannot caption.

    It uses the same images each time and nothing random, so it does not change training.
    """
    count = min(config.caption.previews, len(val.subset))
    if not count or not isinstance(model, Bicaptioning):
        return []
    captioner, search = Captioner(model, tokenizer), Search(config.caption.beam)

    def files() -> dict[str, bytes]:
        samples = [val[position] for position in range(count)]
        views = [centre_view(sample.image, config.data) for sample in samples]
        captions = captioner.caption(stack_views(views)["pixels"], search, attention=True)
        pictures, paragraphs = {}, []
        for n, (sample, view, caption) in enumerate(zip(samples, views, captions, strict=True), 1):
            pictures[f"attention-{n}.png"] = attention_picture(view.pixels, caption.words)
            tiles = "  ".join(f"#{k} {word.text}" for k, word in enumerate(caption.words, 1))
            paragraphs.append(
                f"{n}. {sample.source}\nmodel: {caption.text}\nreference: {sample.captions[0]}\n"
                f"tiles: {tiles}\n"
            )
        return pictures | {"captions.txt": "\n".join(paragraphs).encode(errors="replace")}

    def preview(step: int) -> Metrics:
        made = {}
        with suppress(DivergedError):  # whether the run goes on is for the loop to decide
            made = files() if world.is_rank_zero else {}
        for name, content in made.items():
            try:
                (run.pictures / f"step-{step:07d}-{name}").write_bytes(content)
            except Exception as error:  # each storage has its own types; none is worth the run
                log.warning("The previews of step %d could not be stored: %s", step, error)
                break
        return world.broadcast({})

    return [Evaluation(preview, config.train.eval_every)]


def expected_preview_bytes(tokenizer: Tokenizer, val: Reader, config: Config) -> int:
    """Returns the size of one step's previews, if the model writes captions of the usual length.

    An untrained model's pictures would mislead, because a picture has a tile for each word.
    """
    total, random = 0, torch.Generator().manual_seed(0)
    for position in range(min(config.caption.previews, len(val.subset))):
        sample = val[position]
        tokens = tokenizer.encode(sample.captions[0], config.data.max_tokens)[1:-1]
        words = words_of(tokens, torch.rand(len(tokens), 2, 2, generator=random), tokenizer)
        total += len(attention_picture(centre_view(sample.image, config.data).pixels, words))
    return total
