"""`train.compile=auto`: chooses the fastest mode that passes the trial, and stores the choice."""

import logging
import time
from dataclasses import asdict
from typing import Any

import torch

from pipeline.config import Config, TrainConfig
from pipeline.data.order import micro_batches
from pipeline.errors import DamagedError
from pipeline.io.secrets import redact
from pipeline.io.storage import Location
from pipeline.train.compiled import Mode
from pipeline.train.step import TrainStep
from pipeline.train.task import Task
from pipeline.train.trial import Attempt, Trial
from pipeline.train.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TRIAL_DEVICES = ("cuda",)
"""On a CPU a compiled step is slower."""
MIN_EAGER_SECONDS = 900.0
"""The shortest run that repays the trial, if that takes 5 minutes and saves a third of a step."""
MIN_PASSES = 1000
"""A run with fewer micro-batches left is taken to be too short, without any timing."""
MAX_UNFINISHED = 2
"""A trial can crash its process. After so many that did not finish, the run stays eager."""

_WORDS = {"eager": "eagerly", "compiled": "compiled", "cuda_graphs": "with CUDA graphs"}
_SUBJECTS = {
    "eager": "The eager step",
    "compiled": "The compiled step",
    "cuda_graphs": "The step with CUDA graphs",
}

Choice = dict[str, Any]
"""The content of `compilation.json`."""


def choose_mode(
    train_step: TrainStep, task: Task, config: Config, step: int, file: Location
) -> None:
    """Under `train.compile=auto`, puts the train step in its best mode. Every rank calls this.

    The choice in `file` is reused if it was made under the same conditions.
    """
    settings, world = config.train, train_step.world
    if not _is_automatic(settings, world) or step >= task.steps:
        return
    conditions = _conditions(train_step, config)
    choice = world.broadcast(_read(file, conditions) if world.is_rank_zero else {})
    is_new = "mode" not in choice

    def store(content: Choice) -> None:
        if world.is_rank_zero:
            file.write_json({"format_version": FORMAT_VERSION} | redact(content | conditions))

    if is_new and (unfinished := choice.get("unfinished_trials", 0)) >= MAX_UNFINISHED:
        problem = f"{unfinished} trials did not finish. To try again, delete {file}"
        choice = {"mode": "eager", "attempts": {"compiled": asdict(Attempt(problem=problem))}}
    elif is_new:
        store({"unfinished_trials": unfinished + 1})
        try:
            choice = _run_trial(train_step, task, config, step)
        except KeyboardInterrupt:  # no fault of the trial's
            store({"unfinished_trials": unfinished})
            raise
    if is_new:
        store(choice)
    train_step.forward.use(choice["mode"], tolerate_errors=True)
    if world.is_rank_zero:
        _log(choice, is_new)


def will_try_compiling(steps: int, seconds: float, settings: TrainConfig, world: World) -> bool:
    """True if a run of so many eager steps and seconds would start the trial of compilation."""
    passes = micro_batches(settings.batch_size, settings.device_batch_size, world.size, world.rank)
    is_long = steps * len(passes) >= MIN_PASSES and seconds >= MIN_EAGER_SECONDS
    return is_long and _is_automatic(settings, world)


def _is_automatic(settings: TrainConfig, world: World) -> bool:
    """True if the settings leave the mode to a trial, on a device where that can pay."""
    return (
        settings.compile == "auto" and not settings.compiles and world.device.type in TRIAL_DEVICES
    )


def _run_trial(train_step: TrainStep, task: Task, config: Config, step: int) -> Choice:
    """Tries the modes in turn until one fails, and returns the choice of the fastest."""
    settings, world, began = config.train, train_step.world, time.perf_counter()
    passes = micro_batches(settings.batch_size, settings.device_batch_size, world.size, world.rank)
    passes_left = len(passes) * (task.steps - step)
    if passes_left < MIN_PASSES:
        return {"mode": "eager", "attempts": {}, "too_short": True}
    trial = Trial(train_step, task, config, step)
    attempts: dict[Mode, Attempt] = {"eager": trial.attempt("eager")}
    eager_seconds = attempts["eager"].seconds
    too_short = eager_seconds is not None and eager_seconds * passes_left < MIN_EAGER_SECONDS
    if eager_seconds is not None and not too_short:
        if world.is_rank_zero:
            log.info("Trying torch.compile, which takes minutes. train.compile=false skips it.")
        attempts["compiled"] = trial.attempt("compiled")
        if settings.cuda_graphs == "auto" and not attempts["compiled"].problem:
            attempts["cuda_graphs"] = trial.attempt("cuda_graphs")
    usable = {mode: each.seconds for mode, each in attempts.items() if each.seconds is not None}
    return {
        "mode": min(usable, key=usable.__getitem__, default="eager"),
        "attempts": {mode: asdict(each) for mode, each in attempts.items()},
        "too_short": too_short,
        "trial_seconds": time.perf_counter() - began,
    }


def _conditions(train_step: TrainStep, config: Config) -> Choice:
    """Returns what a choice depends on, and what may differ when its run resumes."""
    settings, world = config.train, train_step.world
    passes = micro_batches(settings.batch_size, settings.device_batch_size, world.size, 0)
    is_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if is_gpu else world.device.type
    conditions = {
        "torch": str(torch.__version__),
        "devices": sorted(set(world.gather(device))),
        "precision": train_step.precision.name,
        "micro_batch": len(passes[0]),
        "accumulates": len(passes) > 1,
        "distributed": world.size > 1,
        "cuda_graphs": settings.cuda_graphs,
        "loss_chunk": settings.loss_chunk,
        "activation_checkpointing": settings.activation_checkpointing,
    }
    return {"conditions": conditions}


def _read(file: Location, conditions: Choice) -> Choice:
    """Returns the stored choice, or nothing if it is absent, damaged or for other conditions."""
    try:
        stored = file.read_versioned(FORMAT_VERSION)
    except (FileNotFoundError, DamagedError):
        return {}
    now, then = conditions["conditions"], stored.get("conditions", {})
    if changed := [name for name, value in now.items() if then.get(name) != value]:
        log.info(
            "Choosing again whether to compile, because of a change in %s.", ", ".join(changed)
        )
        return {}
    return stored if stored.get("mode", "eager") in _WORDS else {}


def _log(choice: Choice, is_new: bool) -> None:
    """Logs the mode with the timings, and warns of each mode that was rejected."""
    attempts, timings = choice.get("attempts", {}), []
    for mode, attempt in attempts.items():
        if attempt["problem"]:
            log.warning("%s did not pass the trial: %s.", _SUBJECTS[mode], attempt["problem"])
        else:
            timings.append(f"{1000 * attempt['seconds']:.1f} ms {_WORDS[mode]}")
    log.info(
        "Training %s%s.%s%s",
        _WORDS[choice["mode"]],
        "" if is_new else ", as chosen at an earlier start",
        " The run is too short to repay compilation." if choice.get("too_short") else "",
        f" A micro-batch took {', '.join(timings)}." if timings else "",
    )
