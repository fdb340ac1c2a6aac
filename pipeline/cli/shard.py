"""Pack captioned images into shuffled, indexed WebDataset tars."""

from argparse import ArgumentParser, Namespace
from typing import Any

from pipeline.cli.options import add_local, compute_for, number
from pipeline.storage import Location


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a COCO root, or one captions JSON")
    parser.add_argument("--name", metavar="DATASET", required=True, help="the dataset's name")
    parser.add_argument("--images", metavar="DIR", help="the image folder, if not the usual one")
    parser.add_argument(
        "--split", metavar="NAME", help="the split that a file becomes (train), or one of a root"
    )
    parser.add_argument(
        "--size",
        type=number(int, 32),
        metavar="PIXELS",
        help="shrink larger images to this short side (default: keep their bytes)",
    )
    parser.add_argument(
        "--shard-size", type=number(int, 1), default=1000, metavar="N", help="images per tar (1000)"
    )
    parser.add_argument(
        "--max-rejected",
        type=number(float, 0, 1),
        default=0.05,
        metavar="SHARE",
        help="fail when rejects pass both 20 images and this share of a split (0.05)",
    )
    add_local(parser)


def run(args: Namespace) -> dict[str, Any]:
    from pipeline.data.shards.manifest import DatasetFolder
    from pipeline.data.shards.writing import ShardOptions
    from pipeline.data.sources.coco import coco_splits
    from pipeline.stages.shard import shard

    dataset = DatasetFolder(args.storage, args.name)
    images = Location.parse(args.images) if args.images else None
    sources = coco_splits(Location.parse(args.source), images, args.split)
    options = ShardOptions(args.shard_size, args.size, args.max_rejected)
    return shard(dataset, sources, options, compute_for(args))


def describe(result: dict[str, Any], args: Namespace) -> str:
    splits = [
        f"  {name}: {split['images']:,} images, {split['captions']:,} captions, "
        f"{split['shards']:,} shards, {split['rejected']:,} rejected"
        for name, split in result["splits"].items()
    ]
    following = f"Next: virtex pretrain --recipe smoke --data {result['name']}"
    return "\n".join([f"Dataset {result['name']} is in {result['location']}", *splits, following])
