"""The loader on one core, against Pillow's decode and crop of the same JPEGs.

python -m benchmarks.host.decoding --coco CAPTIONS.json IMAGE_FOLDER

Without `--coco`, the images are generated at COCO's size.
"""

import argparse
import io
import statistics
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import imagecodecs  # noqa: F401  # without it, the loader would fall back to Pillow
import numpy as np
import torch
from PIL import Image

from benchmarks.host.table import Options, Row, format_table, median_ratio
from benchmarks.speed.photos import original_dataset
from benchmarks.speed.timing import in_turns, rate
from pipeline.config import Config, ModelConfig, TrainConfig
from pipeline.data.images.augment import draw_augmentation, random_box
from pipeline.data.images.decoding import decode
from pipeline.data.images.jpeg_crop import open_lazily
from pipeline.pretrain.task import Pretraining
from pipeline.pretrain.vocabulary import train_tokenizer
from pipeline.train.corpus import open_corpus
from pipeline.train.world import World

TARGET = 1.3
BATCH, BATCHES_PER_ROUND = 32, 12


def measure(options: Options, coco: Sequence[Path] | None = None) -> list[Row]:
    """Times the sides in turns, a batch at a time. Both draw the crops of the `paper` recipe."""
    batch, images = (2, 5) if options.small else (BATCH, 131)
    dataset = original_dataset(options.scratch, images, coco)
    config = Config(ModelConfig("resnet18", width=128), train=TrainConfig(batch_size=batch))
    corpus, data = open_corpus(dataset, config), config.data
    tokenizer = train_tokenizer(corpus.train, data)
    pretraining = Pretraining(corpus, tokenizer, config, World.single_process())
    reader, steps, random = pretraining.train.readers[0], count(), np.random.default_rng(0)
    jpegs = [reader.file(position) for position in range(len(corpus.train))]

    def pillow(jpeg: bytes) -> None:
        image = Image.open(io.BytesIO(jpeg))
        box = random_box(*image.size, data.min_crop_area, random)
        np.asarray(image.resize((data.image_size,) * 2, Image.Resampling.BILINEAR, box))

    def decode_crop(jpeg: bytes, resize: bool) -> None:
        image = open_lazily(jpeg) or decode(jpeg)
        drawn = draw_augmentation(image.width, image.height, data, random)
        crop = np.require(image.crop(drawn.box), requirements="W")
        if resize:
            drawn.view(crop, data)

    def each_file(work: Callable[[bytes], object]) -> Callable[[], float]:
        files = (jpegs[number % len(jpegs)] for number in count())
        return partial(rate, lambda: work(next(files)), 1, batch, torch.device("cpu"))

    def our_batch() -> None:
        pretraining.batch(next(steps), range(batch))

    sides: dict[str, Callable[[], float]] = {
        "Pillow": each_file(pillow),
        "ours": partial(rate, our_batch, batch, 1, torch.device("cpu")),
        "decoding": each_file(partial(decode_crop, resize=False)),
        "view": each_file(partial(decode_crop, resize=True)),
    }
    in_turns(sides, 1)
    rounds = [
        in_turns(sides, 1 if options.small else BATCHES_PER_ROUND) for _ in range(options.rounds)
    ]
    rates = {name: [statistics.harmonic_mean(each[name]) for each in rounds] for name in sides}
    decoding, view = (median_ratio(rates["ours"], rates[part]) for part in ("decoding", "view"))
    note = (
        f"{len(jpegs)} {'given' if coco else 'generated'} JPEGs of "
        f"{statistics.mean(map(len, jpegs)) / 1000:.0f} kB, to crops of {data.image_size} px. "
        '"before" is Pillow\'s decode and crop, from memory. Of our time, decoding takes '
        f"{decoding:.0%}, flipping and resizing {view - decoding:.0%}, and reading, checking, "
        f"tokenising and stacking {1 - view:.0%}."
    )
    met = median_ratio(rates["ours"], rates["Pillow"]) >= TARGET
    name = "Loader, images/s on one core"
    return [Row(name, rates["Pillow"], rates["ours"], f"{TARGET}×", met, note)]


def main() -> None:
    parser = argparse.ArgumentParser(description="The loader against Pillow's decode and crop.")
    parser.add_argument(
        "--coco",
        nargs=2,
        type=Path,
        metavar=("CAPTIONS", "IMAGES"),
        help="a few hundred are enough",
    )
    parser.add_argument("--rounds", type=int, default=Options.rounds)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("Use at least 1 round.")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        print(format_table(measure(Options(Path(scratch), args.rounds), args.coco)))


if __name__ == "__main__":
    main()
