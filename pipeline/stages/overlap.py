"""How many of a task's evaluation images a backbone has been trained on."""

import re
from collections.abc import Collection

from pipeline.data.shards.manifest import DatasetFolder
from pipeline.recipes.files import read_recipe
from pipeline.recipes.keys import PRETRAIN
from pipeline.recipes.resolve import resolve
from pipeline.runs.folder import RunFolder
from pipeline.train.corpus import mixed_into, open_corpus


def seen_in_pretraining(run: RunFolder, names: Collection[str], generated: bool) -> int | None:
    """Follows the runs that this one started from. None where their images are not known."""
    wanted, seen = {_image_id(name) for name in names}, set()
    visited = set()
    while run.name not in visited and (record := run.record()):
        visited.add(run.name)
        if record.task == PRETRAIN and record.about["generated"] == generated:
            config = resolve(read_recipe(str(run.config)), {})
            dataset = DatasetFolder(run.storage, record.about["dataset"])
            if not all(each.splits() for each in (dataset, *mixed_into(dataset, config.data))):
                return None
            rows = open_corpus(dataset, config).train.index_rows()
            seen |= wanted.intersection(_image_id(row["source"]) for row in rows)
        if "backbone_run" not in record.about:
            from_scratch = "random" if record.task == PRETRAIN else None
            return (
                len(seen) if record.about.get("backbone_kind", from_scratch) == "random" else None
            )
        run = RunFolder(run.storage, record.about["backbone_run"])
    return None


def _image_id(name: str) -> str:
    """COCO's 2014 and 2017 names of a photograph end in the same twelve digits."""
    stem = re.split(r"[/\\]", name)[-1].rpartition(".")[0]
    return stem[-12:] if re.search(r"\d{12}$", stem) else stem
