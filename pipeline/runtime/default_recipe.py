"""Chooses the recipe of a command that is given none, from its data and its starting weights."""

import logging
from contextlib import suppress

from pipeline.data.scenes import is_generated
from pipeline.data.shards.batches import parse_shares
from pipeline.data.shards.manifest import DatasetFolder
from pipeline.errors import UsageError
from pipeline.io.storage import Location, access_errors
from pipeline.recipes.keys import PRETRAIN, Settings
from pipeline.runs.run import Run
from pipeline.task_table import TRANSFER_TASKS

log = logging.getLogger(__name__)


def transfer_recipe(task: str, backbone: str, root: Location) -> str:
    """Returns the recipe of a transfer task on the data at `root`."""
    if _holds_scenes(root):
        return _announce("demo")
    return _announce(_for_real_data(backbone) if TRANSFER_TASKS[task].own_data else "paper")


def pretraining_recipe(storage: Location, *trials: Settings) -> str:
    """Returns the recipe of a run, a study or a sweep, given the user's settings for each trial."""
    recipe, *others = sorted({_for_pretraining(settings, storage) for settings in trials})
    if others:
        raise UsageError(
            f"Some trials call for the recipe {recipe}, and others for {others[0]}. Choose one for "
            "all with --recipe."
        )
    return _announce(recipe)


def _for_pretraining(settings: Settings, storage: Location) -> str:
    """Returns the recipe of one pretraining run. A run that is continued gives its own."""
    given = {key: str(value) for key, value in settings.items() if value}
    if name := given.get("init.continue_run"):
        run = Run.open(storage, name)
        run.finished(tasks=[PRETRAIN], to="serve as init.continue_run")
        return run.config.url
    start = given.get("init.backbone") or given.get("init.run")
    # Only these let a run with starting weights train on generated scenes.
    asks_for_scenes = given.keys() & {"data.dataset", "datasets.captions", "data.generated_scenes"}
    earlier = Run.find(storage, given["init.run"]) if "init.run" in given else None
    record = earlier and earlier.record()
    if start and not (asks_for_scenes or (record and record.about.get("generated"))):
        return _for_real_data(start)
    is_demo = all(_is_generated(key, value, storage) for key, value in given.items())
    return "demo" if is_demo else _for_real_data(start)


def _for_real_data(start: str | None) -> str:
    """Returns the recipe for the user's own data, from these weights."""
    return "fast" if start in (None, "random") else "adapt"


def _is_generated(key: str, value: str, storage: Location) -> bool:
    """False if the setting names data to train or score on that is not generated scenes."""
    if key == "data.dataset":
        with suppress(UsageError, OSError):  # the command itself explains a wrong name
            datasets = (DatasetFolder(storage, name) for name in parse_shares(value))
            splits = (split for each in datasets for split in each.require_splits().values())
            return all(split.generated and not split.inherited for split in splits)
        return False
    names_data = "datasets" in key.split(".") and not key.endswith(".generated_scenes")
    return not names_data or _holds_scenes(Location.parse(value))


def _holds_scenes(place: Location) -> bool:
    """True if the folder or file belongs to generated scenes."""
    with access_errors(place, "read"):
        return is_generated(place)


def _announce(recipe: str) -> str:
    """Logs the choice, and returns it."""
    log.info("The recipe is %s. --recipe chooses another.", recipe)
    return recipe
