"""Images per CPU second of the `web` recipe and of open_clip's CoCa, from tars to the update.

    pip install 'open_clip_torch[training]'
    python -m benchmarks.host.coca --coco CAPTIONS.json IMAGE_FOLDER

Each side runs its own trainer with one thread and one loader process, in fp32 on the CPU. The time
of all its processes counts, but not its start. Without `--coco`, the images are generated.
"""

import argparse
import importlib.util
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.coca.flops import gflop_per_image, vit_gflop_per_image
from benchmarks.coca.sides import FULL, MAX_TOKENS, REDUCED, TINY, Coca, Web, write_tokenizer
from benchmarks.coca.trainers import Job, paused_trainer
from benchmarks.host.table import Options, Row, format_table, median_ratio
from benchmarks.speed.photos import original_dataset
from benchmarks.speed.timing import in_turns, print_table
from pipeline.data.shards.read import Subset

TARGET = 1.5
WARM_STEPS = 2
INSTALL = "pip install 'open_clip_torch[training]'"
SIDES: tuple[Web | Coca, ...] = (
    *(Web(224), Coca(224), Web(224, drops_tokens=False), Coca(224, trimmed=True)),
    *(Web(112), Coca(112, trimmed=True)),
)
"""The target is for the first two. The recipe takes 90% of its steps at 112 px."""


def measure(options: Options, coco: Sequence[Path] | None = None) -> list[Row]:
    """Prints every side's speed and FLOPs, and returns the row of the first two."""
    if not importlib.util.find_spec("open_clip_train"):
        print(f"Skipped the comparison with CoCa. It needs open_clip: {INSTALL}")
        return []
    from tokenizers import Tokenizer

    size, sides = (TINY, SIDES[:2]) if options.small else (REDUCED, SIDES)
    dataset = original_dataset(options.scratch, 8 * size.batch, coco)
    rows = Subset.of(dataset, dataset.require_splits()["train"]).index_rows()
    captions = [row["captions"] for row in rows]
    tokenizer = write_tokenizer(
        options.scratch / "tokenizer", (c for own in captions for c in own), size
    )

    with ExitStack() as running:
        trainers = {}
        for number, side in enumerate(sides):
            (folder := options.scratch / f"side-{number}").mkdir()
            job = Job(side, size, dataset, tokenizer, folder)
            trainers[str(side)] = running.enter_context(paused_trainer(job))
        steps = {name: trainer.step for name, trainer in trainers.items()}
        in_turns(steps, WARM_STEPS)
        for trainer in trainers.values():
            trainer.finish_start()
        rates = in_turns(steps, options.rounds)
        others = {name: f"{each.share_of_other_processes():.1%}" for name, each in trainers.items()}

    encode = Tokenizer.from_file(str(tokenizer / "tokenizer.json")).encode
    lengths = [min(MAX_TOKENS, len(encode(own[0]).ids)) for own in captions[: size.batch]]
    flops = {
        title: {str(side): f"{gflop_per_image(side, counted, lengths):.1f}" for side in sides}
        for title, counted in (("GFLOP/image", size), ("at full size", FULL))
    }
    ours, theirs = map(str, sides[:2])
    print_table("Per CPU second", rates, ours, flops | {"time in other processes": others})
    note = (
        f'"before" is open_clip\'s CoCa. Both have width {size.width}, a ViT of {size.vit_depth} '
        f"layers at 224 px and a batch of {size.batch}, with {'given' if coco else 'generated'} "
        f"images and captions of {statistics.mean(lengths):.0f} tokens. An image takes "
        f"{flops['GFLOP/image'][ours]} GFLOP, and {flops['GFLOP/image'][theirs]} in CoCa. "
        f"The ViT alone takes {vit_gflop_per_image(size, 224):.1f}."
    )
    met = median_ratio(rates[ours], rates[theirs]) >= TARGET
    return [Row("web, images per CPU second", rates[theirs], rates[ours], f"{TARGET}×", met, note)]


def main() -> None:
    parser = argparse.ArgumentParser(description="The web recipe against open_clip's CoCa.")
    parser.add_argument(
        "--coco",
        nargs=2,
        type=Path,
        metavar=("CAPTIONS", "IMAGES"),
        help="a few hundred are enough",
    )
    parser.add_argument("--rounds", type=int, default=Options.rounds)
    parser.add_argument("--small", action="store_true", help="a tiny size, to try the benchmark")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("Use at least 1 round.")
    with tempfile.TemporaryDirectory() as scratch:
        if rows := measure(Options(Path(scratch), args.rounds, args.small), args.coco):
            print("", format_table(rows), sep="\n")


if __name__ == "__main__":
    main()
