"""`virtex adapt`: shards captioned images, adapts a backbone to them, and compares the two."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from pipeline.config import Config
from pipeline.data.content import Hasher
from pipeline.data.sources.recognise import open_caption_source
from pipeline.errors import UsageError, count_with_noun
from pipeline.io.storage import Location, require_writable
from pipeline.model.backbone_settings import with_backbone
from pipeline.model.backbone_sources import find_backbone
from pipeline.pretrain.command import pretrain
from pipeline.pretrain.warm_start import find_warm_start
from pipeline.runs.folder import Result, named_run
from pipeline.runtime.compute import Compute
from pipeline.tasks.command import transfer
from pipeline.tasks.datasets import dataset_for
from pipeline.train.corpus import file_key, open_corpus, scored_files

log = logging.getLogger(__name__)

RECIPE, LABELS_TASK = "adapt", "few-shot"


def adapt(
    paths: Sequence[str],
    images: Location | None,
    labels: Location | None,
    config: Config,
    few_shot: Config,
    storage: Location,
    compute: Compute,
    name: str | None,
) -> Result:
    """Returns the pretraining run's result. With `labels`, its metrics have the few-shot scores."""
    if not paths:
        raise UsageError("There is no source of captions. Name a file or a folder.")
    if config.data.dataset or config.datasets.captions or config.init.continue_run:
        raise UsageError(
            "`virtex adapt` takes its data from SOURCE. For data.dataset, datasets.captions or "
            "init.continue_run, use `virtex pretrain --recipe adapt`."
        )
    # A bad name, source, backbone or labelled dataset is refused before the sharding.
    if name:
        named_run(storage, name)
    require_writable(storage)
    hasher, sources = Hasher(storage, compute), open_caption_source(list(paths), images)
    start, _ = find_warm_start(config, storage)
    scored = scored_files(labels, hasher) if labels else set()

    captions = dataset_for(sources, storage, hasher)
    captions.shard(compute)
    data = replace(config.data, dataset=captions.dataset.name)
    if labels:
        rows = open_corpus(captions.dataset, replace(config, data=data)).train.index_rows()
        if shared := sum(file_key(row) in scored for row in rows):
            left_out = count_with_noun(shared, "image")
            log.info("Training leaves out the %s that --labels is scored on.", left_out)
            data = replace(data, exclude_val_of=labels.url)
    result = pretrain(RECIPE, replace(config, data=data), storage, compute, name)
    if not (labels and start):
        return result

    ours = find_backbone(result["name"], storage, config)
    few_shot = with_backbone(few_shot, ours.spec)  # both get the adapted size and crop
    before, after = (
        transfer(LABELS_TASK, RECIPE, few_shot, each, labels, storage, compute)
        for each in (start.source, ours)
    )
    scores = {"top1": after["metrics"]["top1"], "start_top1": before["metrics"]["top1"]}
    about = {"shots": after["shots"], "classifier_run": after["name"]}
    return result | about | {"metrics": result["metrics"] | scores}
