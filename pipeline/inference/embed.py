"""`virtex embed`: writes the features of images, or of a sharded dataset, to a Parquet file."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from pipeline.config import Config, DataConfig
from pipeline.data.images.value_range import choose_range, parse_value_range
from pipeline.data.shards.manifest import DatasetFolder, Split
from pipeline.data.shards.scaling import range_for
from pipeline.data.shards.subset import Subset
from pipeline.errors import UsageError
from pipeline.inference.caption import require_writable_file
from pipeline.inference.captions import require_batch_size
from pipeline.inference.embed_dataset import embed_dataset
from pipeline.inference.embedder import Embedder
from pipeline.inference.embedding_files import write_embeddings
from pipeline.inference.inputs import Given, ListedInputs, sample_spans
from pipeline.inference.matching import load_matcher
from pipeline.io.progress import progress_bar
from pipeline.io.storage import Location
from pipeline.model.backbone_settings import require_image_size
from pipeline.model.backbone_sources import BackboneSource, find_backbone
from pipeline.runtime.compute import Compute

log = logging.getLogger(__name__)

_PREPROCESSING = ("image_size", "eval_crop", "value_range")


def embed(
    backbone: str,
    storage: Location,
    images: Sequence[Given],
    out: Location,
    config: Config,
    *,
    given_keys: Collection[str],
    dataset: str | None,
    split: str | None,
    joint: bool,
    batch_size: int,
    compute: Compute,
) -> dict[str, Any]:
    """Embeds the images or a split of a dataset into `out`, and returns what was written.

    `given_keys` are the settings that the user gave. They replace the backbone's own.
    """
    if bool(images) == bool(dataset):
        raise UsageError("Name the images and folders to embed, or else a dataset with --data.")
    if split and not dataset:
        raise UsageError("--split needs --data, the name of a sharded dataset.")
    if not out.name.lower().endswith(".parquet"):
        raise UsageError(f"--out {out} will be a Parquet file. End its name with .parquet.")
    require_batch_size(batch_size)
    require_writable_file(out)
    source = find_backbone(backbone, storage, config)
    _require_model_settings_apply(source, config, given_keys)
    embedder = _load_embedder(source, config, set(given_keys) - set(config.auto), joint)
    data = embedder.data
    known = parse_value_range(data.value_range, "data.value_range")

    if dataset:
        folder = DatasetFolder(storage, dataset)
        split, stored = _choose_split(folder, split)
        subset = Subset.of(folder, stored)
        embedder = embedder.with_range(range_for(subset, data, known))
        origin = {"dataset": dataset, "split": split, "content": stored.checksums}
        description = embedder.describe(source.label, origin)
        count, unreadable = embed_dataset(
            embedder, description, subset, out, storage, config, batch_size, compute
        )
    else:
        inputs = ListedInputs(images)
        embedder = embedder.with_range(choose_range(known, sample_spans(inputs), "the input"))
        description = embedder.describe(source.label, {"folder": os.getcwd()})
        with write_embeddings(out, description) as writer:
            with progress_bar("Embedding", len(inputs)) as advance:
                embedder.write(inputs, batch_size, writer, advance)
            if not writer.images:
                raise UsageError("No image could be read, for the reasons above. Replace them.")
        count, unreadable = writer.images, writer.unreadable
    return {
        "backbone": source.label,
        "out": str(out),
        "space": description.space,
        "image_size": data.image_size,
        "images": count,
        "dimensions": description.dimensions,
        "unreadable": unreadable,
    }


def _require_model_settings_apply(
    source: BackboneSource, config: Config, given: Collection[str]
) -> None:
    """Raises UsageError for a `model.` setting that the backbone's own values would override."""
    spec, model = source.spec, config.model
    overridden = {
        "model.backbone": source.kind != "imagenet" and model.backbone != spec.architecture,
        "model.backbone_args": model.backbone_args != spec.arguments,
        "model.pixel_mean": model.pixel_mean not in ((), spec.mean),
        "model.pixel_std": model.pixel_std not in ((), spec.std),
    }
    for key in sorted(given) if source.kind != "random" else ():
        if overridden.get(".".join(key.split(".")[:2])):
            raise UsageError(
                f"{source.label} carries its own architecture and normalisation, so {key} would "
                "have no effect. Leave it out."
            )


def _load_embedder(
    source: BackboneSource, config: Config, given: Collection[str], joint: bool
) -> Embedder:
    """Loads the backbone, or with `joint` the run's trained model, with its preprocessing."""
    matcher = None
    if joint:
        if source.run:
            matcher = load_matcher(source.run, torch.device("cpu"))
        if not (matcher and matcher.has_joint_space):
            raise UsageError(
                f"{source.label} has no joint image and text space. --joint needs a run with "
                "adapt.text_encoder, as --recipe adapt has, or with a contrastive term: "
                "model.contrast or model.objective=contrastive. "
                "Leave out --joint for the backbone's features, or give `virtex search` the images."
            )
        backbone, own = matcher.model.backbone, matcher.data
    else:
        backbone, own = source.load().module(), _declared_view(source, given)
    unset = {name: getattr(own, name) for name in _PREPROCESSING if f"data.{name}" not in given}
    data = replace(config.data, **unset)
    require_image_size(backbone.spec, data.image_size, "data.image_size")
    precision = config.train.precision if "train.precision" in given else "fp32"
    return Embedder(backbone, data, precision, matcher)


def _declared_view(source: BackboneSource, given: Collection[str]) -> DataConfig:
    """Returns the preprocessing that a backbone carries. Warns if its run used another size."""
    spec, record = source.spec, source.run.record() if source.run else None
    trained = record.settings.get("data.image_size") if record else None
    if trained not in (None, spec.image_size) and "data.image_size" not in given:
        log.warning(
            "%s declares %d px, as all of torchvision's ResNets do, and was trained at %d px. "
            "To embed at that size, add data.image_size=%d.",
            *(source.label, spec.image_size, trained, trained),
        )
    return DataConfig(
        image_size=spec.image_size,
        eval_crop=spec.crop or DataConfig.eval_crop,
        value_range=source.stored_range() or (),
    )


def _choose_split(dataset: DatasetFolder, given: str | None) -> tuple[str, Split]:
    """Returns the split to embed and its name: the given one, the only one, or else "train"."""
    splits = dataset.require_splits()
    name = given or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise UsageError(
            f'Dataset "{dataset.name}" has no split "{name}". Give --split {" or ".join(splits)}.'
        )
    if len(splits) > 1 and not given:
        log.info('Embedding the split "train". --split chooses among %s.', ", ".join(splits))
    return name, splits[name]
