"""A sweep's trials: each is one training run, followed by its linear probes."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.config import Config
from pipeline.data.content import Hasher
from pipeline.data.sources.voc import find_year
from pipeline.errors import UsageError
from pipeline.io.secrets import redact
from pipeline.io.storage import Location
from pipeline.manage.disk.needs import places_read_with
from pipeline.model.backbone_sources import find_backbone, run_backbone
from pipeline.pretrain.command import PretrainPlan, plan_pretraining, run_pretraining
from pipeline.pretrain.datasets import find_captions
from pipeline.recipes.files import Recipe
from pipeline.recipes.keys import DEVICE_BATCH, Settings
from pipeline.recipes.resolve import resolve, with_layer
from pipeline.recipes.sweeps import Sweep
from pipeline.runs.identity import FirstDeviceBatch
from pipeline.runs.locate import locate_plan
from pipeline.runs.run import Run
from pipeline.runtime.compute import Compute
from pipeline.studies.graph import Stage, run_stage, stage_of_run
from pipeline.studies.study import open_study_task
from pipeline.task_table import SUPERVISED_TASK, TRIAL_PROBES
from pipeline.tasks.base import TransferTask
from pipeline.tasks.classification import LinearClassification
from pipeline.tasks.command import TransferPlan, plan_transfer, run_transfer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrialPlan:
    """A trial's checked training and probes, before it has a name."""

    overrides: Settings
    training: PretrainPlan | TransferPlan
    probes: list[tuple[Config, TransferTask]]

    @property
    def probe_metric(self) -> str | None:
        """The metric of the probe that runs during training, if there is one."""
        probe = self.training.inputs.probe if isinstance(self.training, PretrainPlan) else None
        return probe.metric if probe else None

    def started_with(self, first: FirstDeviceBatch) -> "TrialPlan":
        """Returns the plan with the identity that this device batch size gave its pretraining."""
        if not isinstance(self.training, PretrainPlan) or DEVICE_BATCH in self.overrides:
            return self
        experiment = replace(self.training.experiment, first_device_batch=first)
        return replace(self, training=replace(self.training, experiment=experiment))

    def places_read(self, storage: Location) -> list[Location]:
        """Returns the datasets, runs and files that the trial's training starts from."""
        own = [self.training.dataset.location] if isinstance(self.training, PretrainPlan) else []
        return [*own, *places_read_with(storage, self.training.experiment.config)]

    def identities(self, storage: Location) -> list[str]:
        """Returns the identities of the trial's runs."""
        unnamed = Run(storage, "trial")  # identities do not depend on names
        plans = self.training, *self.probe_plans(unnamed, started=False)
        return [plan.experiment.identity for plan in plans]

    def probe_plans(self, run: Run, *, started: bool = True) -> list[TransferPlan]:
        """Returns the plans of the transfer tasks that score the backbone of `run`."""
        trained = self.training.experiment
        backbone = run_backbone(run, trained.identity, trained.settings)
        backbone = backbone if started else replace(backbone, run=None)
        return [plan_transfer(trained.recipe, own, backbone, data) for own, data in self.probes]


@dataclass(frozen=True)
class Trial:
    """One named trial of a sweep, ready to run."""

    run: Run
    overrides: Settings
    stages: dict[str, Stage]
    """The training, under "", then each probe under its task."""
    probe_metric: str | None

    def configs(self) -> list[tuple[Config, str | None]]:
        """Returns the config and the task of each of the trial's runs."""
        return [(stage.config, stage.task) for stage in self.stages.values() if stage.config]

    def is_finished(self) -> bool:
        """True if the training and all probes have finished."""
        return all(stage.stored() for stage in self.stages.values())

    def metrics(self) -> dict[str, Any]:
        """Returns the metrics so far. A probe's are prefixed with its task."""
        return {
            f"{task}_{name}" if task else name: value
            for task, stage in self.stages.items()
            for name, value in (stage.stored() or {}).get("metrics", {}).items()
        }

    def attempt(self, compute: Compute) -> str | None:
        """Runs what is left of the trial. Returns the error message if any part fails.

        One probe's failure does not stop the other.
        """

        def error_of(stage: Stage) -> str | None:
            return None if stage.stored() else run_stage(stage, compute)

        training, *probes = self.stages.values()
        return error_of(training) or "\n".join(filter(None, map(error_of, probes))) or None


def plan_trials(
    sweep: Sweep, recipe: Recipe, storage: Location, compute: Compute
) -> list[TrialPlan]:
    """Checks every trial, shards the data that they share, and returns their plans."""
    recipes = [with_layer(recipe, sweep.origin, overrides) for overrides in sweep.trials]
    configs = [resolve(each, {}) for each in recipes]
    hasher = Hasher(storage, compute)
    base = _with_probe_data_as_dataset(resolve(recipe, {}))
    probes = [
        d
        for task in TRIAL_PROBES
        if (d := open_study_task(task, base, resolve(recipe, {}, task), storage, hasher))
    ]

    def probes_under(own: Recipe) -> list[tuple[Config, TransferTask]]:
        return [(resolve(own, {}, data.name), data) for data in probes]

    sources = {_caption_source_key(config): config for config in configs}
    captions = {
        source: find_captions(config, storage, hasher) for source, config in sources.items()
    }
    plans = []
    for overrides, own, config in zip(sweep.trials, recipes, configs, strict=True):
        found = captions[_caption_source_key(config)]
        training = plan_pretraining(recipe.built_in, config, found)
        plans.append(TrialPlan(overrides, training, probes_under(own)))
    if sweep.asha and not all(plan.probe_metric for plan in plans):
        raise UsageError(f"{sweep.origin} asks for ASHA, which needs a probe. Set probe.data.")

    labelled = [data for data in probes if isinstance(data, LinearClassification)]
    if sweep.supervised and not labelled:
        log.info("There is no ImageNet data, so the supervised baselines are left out.")
    for data in labelled:
        for overrides in sweep.supervised:
            own = with_layer(
                recipe, sweep.origin, {k: v for k, v in overrides.items() if k == "train.seed"}
            )
            config = resolve(own, overrides, SUPERVISED_TASK)
            scratch = find_backbone("random", storage, config)
            supervised = plan_transfer(
                recipe.built_in, config, scratch, data.fine_tuned(SUPERVISED_TASK)
            )
            plans.append(TrialPlan(overrides, supervised, probes_under(own)))
        data.shard(storage, compute)
    for found in captions.values():
        found.shard(compute)
    return plans


def trial_of(plan: TrialPlan, number: int, sweep: Run) -> Trial:
    """Turns a plan into a trial, named after the sweep, its number and its overrides."""
    overrides = redact(plan.overrides)
    words = "-".join(f"{key.rpartition('.')[2]}={value}" for key, value in overrides.items())
    words = words if isinstance(plan.training, PretrainPlan) else f"supervised-{words}"
    label = re.sub(r"[^\w.=-]+", "_", words, flags=re.ASCII)[:44]
    run = Run(sweep.storage, f"{sweep.name}-{number:02d}-{label}")
    about = {"parent_run": sweep.name, "overrides": plan.overrides}
    plan = replace(plan, training=locate_plan(plan.training, run.storage, run)[0])
    stages = {"": _make_stage(plan.training, run, about)}
    for probe in plan.probe_plans(run):
        folder = Run(run.storage, f"{run.name}-{probe.data.name}")
        stages[probe.data.name] = _make_stage(
            *locate_plan(probe, run.storage, folder), {"parent_run": run.name}
        )
    return Trial(run, overrides, stages, plan.probe_metric)


def _make_stage(plan: PretrainPlan | TransferPlan, run: Run, about: Mapping[str, Any]) -> Stage:
    """Returns the stage that executes a pretraining or transfer plan."""
    start = (
        partial(run_pretraining, plan, about=about)
        if isinstance(plan, PretrainPlan)
        else partial(run_transfer, plan, about=about)
    )
    return stage_of_run(plan.experiment, run, plan.experiment.task, (), start)


def _caption_source_key(config: Config) -> tuple[object, ...]:
    """Returns the settings that decide which captions a trial trains on."""
    return config.data.dataset, config.datasets.captions, config.data.generated_scenes


def _with_probe_data_as_dataset(config: Config) -> Config:
    """Sets `datasets.voc` to `probe.data`, if that is a VOCdevkit with a test split."""
    if config.datasets.voc or not config.probe.data:
        return config
    year = find_year(Location.parse(config.probe.data), 2007)
    if not (year and (year / "ImageSets/Main/test.txt").is_file()):
        return config
    return replace(config, datasets=replace(config.datasets, voc=config.probe.data))
