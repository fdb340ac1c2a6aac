"""Predicts a pretraining run's time, memory and storage on its workers, for `--plan`."""

import math
import resource
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pipeline.config import Config
from pipeline.data.order import micro_batches
from pipeline.data.tokenizer import Tokenizer
from pipeline.io.storage import Location
from pipeline.io.write_speed import seconds_to_write
from pipeline.model.formats.native import save_backbone, save_model
from pipeline.model.text_encoder import TextEncoder
from pipeline.pretrain.assembly import Assembly, WorkerInputs, assemble
from pipeline.pretrain.evaluation_times import time_evaluations
from pipeline.pretrain.previews import expected_preview_bytes
from pipeline.pretrain.search import store_search_head
from pipeline.runs.folder import RunFolder
from pipeline.runtime.execution import worker_conditions
from pipeline.train import auto_compile
from pipeline.train.checkpoints import Checkpoints, RunWriter
from pipeline.train.device import cudnn_benchmark
from pipeline.train.state import TrainState, make_checkpoint, resume
from pipeline.train.step import TrainStep
from pipeline.train.task import Outcome
from pipeline.train.timing import StepTiming, seconds_of, time_steps
from pipeline.train.world import World

ROW_BYTES = 350
"""Of a row of `metrics.jsonl`."""
SMALL_FILE_BYTES = 20_000
"""Of the config, the record, the result and the log together."""


@dataclass(frozen=True)
class _Schedule:
    """How often each thing happens in the steps that are left."""

    rows: int
    validations: int
    probes: int
    checkpoints: int
    """With a probe this is the most, because each new best score adds one."""

    @staticmethod
    def of(left: range, config: Config) -> "_Schedule":
        """Returns the schedule of a run whose last steps these are."""
        train, longest = config.train, max(1, left.stop // config.train.min_evaluations)

        def times(every: int) -> int:  # the last step always counts
            return math.ceil(left.stop / every) - left.start // every if left else 0

        probe_every = min(config.probe.every, longest)
        probes = times(probe_every) if config.probe.data else 0
        both = times(math.lcm(probe_every, train.checkpoint_every)) if probes else 0
        validations = times(min(train.eval_every, longest))
        checkpoints = times(train.checkpoint_every) + probes - both
        return _Schedule(times(train.log_every), validations, probes, checkpoints)


@dataclass(frozen=True)
class _Writes:
    """The sizes of the files that rank 0 stores, and how long that takes."""

    checkpoint_bytes: int
    copy_seconds: float
    """Training waits for this part of a checkpoint."""
    upload_seconds: float
    """Training goes on during this part."""
    result_bytes: int
    """Of the model and the backbone."""
    result_seconds: float
    preview_bytes: int


def forecast(
    inputs: WorkerInputs,
    tokenizer: bytes,
    encoder: TextEncoder | None,
    run: RunFolder,
    world: World,
) -> Outcome:
    """Sets the run up as it would start, and times each of its parts. Every rank runs this.

    The run's folder is only read. The outcome's `step` is the one that the run would start from.
    """
    config = inputs.config
    with worker_conditions(run, config, world), tempfile.TemporaryDirectory() as folder:
        if world.device.type == "cuda":
            torch.cuda.init()
            torch.cuda.reset_peak_memory_stats(world.device)
        scratch = RunFolder(Location.parse(folder), run.name)
        parts = assemble(inputs, Tokenizer(tokenizer), scratch, world)
        train_step = TrainStep(parts.task, config.train, config.optim, world)
        state = resume(train_step, Checkpoints(run.checkpoints), world)
        left = range(state.step, state.step if state.selection.exhausted else parts.task.steps)
        world.gather(None)  # the slowest rank's set-up counts as start-up
        began = time.perf_counter()
        with cudnn_benchmark(), closing(train_step):
            parts.task.model.train()
            phases = [
                (size, steps, time_steps(train_step, parts.task, steps, left.start, config, world))
                for size, steps in _steps_by_image_size(left, config).items()
            ]
            evaluations = time_evaluations(parts, config, world)
        search = {"search": _time_search(parts, encoder, scratch, world)} if encoder else {}
        text_bytes = len(tokenizer) + sum(
            scratch.location.files().get(f.name, 0)
            for f in (scratch.text_encoder, scratch.search_head)
        )
        is_writer = world.is_rank_zero
        writes = _time_writes(parts, train_step, scratch, run.storage) if is_writer else None
        writes = world.broadcast(writes)
        assert writes
        memory = _peak_memory([timing for *_, timing in phases], world)

    schedule = _Schedule.of(left, config)
    stepping = sum(len(steps) * timing.seconds for _, steps, timing in phases)
    scores_start = bool(parts.baseline)
    seconds = {
        "steps": stepping + sum(timing.warm_up_seconds for *_, timing in phases),
        "validation": schedule.validations * evaluations.validation,
        "probes": (schedule.probes + scores_start) * evaluations.probe
        + (1 if parts.pretraining.adaptation else 2) * evaluations.unlabelled_probes,
        "previews": schedule.validations * evaluations.preview,
        **search,
    }
    seconds["checkpoints"] = _seconds_of_writes(writes, schedule, sum(seconds.values()))
    batch = config.train.batch_size
    details = {
        "steps_left": len(left),
        "images_per_second": len(left) * batch / stepping if left else None,
        "seconds_by_part": seconds,
        "image_sizes": [
            {"size": size, "steps": len(steps), "images_per_second": batch / timing.seconds}
            for size, steps, timing in phases
        ],
        "loader_limited": any(timing.loader_limited for *_, timing in phases),
        "will_try_compiling": _will_try_compiling(len(left), stepping, config, world),
        "keeps_best": bool(config.probe.data),
        "may_stop_early": bool(config.probe.patience),
        "precision": train_step.precision.name,
        **memory,
        **_storage(writes, schedule, text_bytes, config, run),
        "timing_seconds": time.perf_counter() - began,
    }
    return Outcome(state.step, {}, details)


def _steps_by_image_size(left: range, config: Config) -> dict[int, range]:
    """Splits the run's last steps into those with the early image size and the others."""

    def size_at(step: int) -> int:
        return config.data.size_at(step / left.stop)

    change = bisect_left(left, config.data.image_size, key=size_at)
    return {size_at(steps[0]): steps for steps in (left[:change], left[change:]) if steps}


def _time_search(parts: Assembly, encoder: TextEncoder, scratch: RunFolder, world: World) -> float:
    """Stores the text encoder in `scratch`, and times fitting search heads to random features."""
    seconds, sample = 0.0, parts.sample
    if sample and world.is_rank_zero:
        encoder.save(scratch.text_encoder)
        shape = 2, len(sample), parts.pretraining.model.backbone.pooled_channels
        trained, start = torch.randn(shape, device=world.device)
        given = sample, trained, start if parts.baseline else None, parts.pretraining.config
        seconds = seconds_of(partial(store_search_head, *given, scratch, world), world)
    return world.broadcast(seconds)


def _time_writes(
    parts: Assembly, train_step: TrainStep, scratch: RunFolder, storage: Location
) -> _Writes:
    """Writes a checkpoint, the model and the backbone to `scratch`, and times the storage too."""
    pretraining, world = parts.pretraining, train_step.world
    model, config = pretraining.model, pretraining.config
    checkpoint = make_checkpoint(train_step, TrainState())
    with closing(RunWriter(scratch, 0, 1)) as writer:
        copying = seconds_of(lambda: writer.save(checkpoint, None), world)
        writing = seconds_of(writer.wait, world)
    checkpoint_bytes = sum(scratch.checkpoints.files().values())
    scratch.checkpoints.delete_folder()

    def save_result() -> None:
        save_model(model, config.model, scratch.model)
        save_backbone(model.backbone.state_dict(), model.backbone.spec, scratch.backbone)

    saving = seconds_of(save_result, world)
    result_bytes = scratch.model.size() + scratch.backbone.size()
    upload = seconds_to_write(storage, checkpoint_bytes)
    return _Writes(
        checkpoint_bytes,
        copying,
        writing + upload,
        result_bytes,
        saving + upload * result_bytes / checkpoint_bytes,
        expected_preview_bytes(pretraining.tokenizer, pretraining.val, config)
        if parts.preview
        else 0,
    )


def _seconds_of_writes(writes: _Writes, schedule: _Schedule, training: float) -> float:
    """Returns how long the run waits for its checkpoints and its result to be stored."""
    count = schedule.checkpoints
    if not count:
        return writes.result_seconds
    backlog = max(0.0, writes.upload_seconds - training / count)  # one is in flight at a time
    waits = count * writes.copy_seconds + (count - 1) * backlog + writes.upload_seconds
    return waits + writes.result_seconds


def _storage(
    writes: _Writes, schedule: _Schedule, text_bytes: int, config: Config, run: RunFolder
) -> dict[str, int]:
    """Returns the size of the run's folder: now, at the end and at its largest."""
    stored = run.location.files()
    earlier = sum(size for name, size in stored.items() if not name.startswith("checkpoints/"))
    others = (earlier or text_bytes + SMALL_FILE_BYTES) + schedule.rows * ROW_BYTES
    others += schedule.validations * writes.preview_bytes
    written = len(Checkpoints(run.checkpoints).steps()) + schedule.checkpoints
    kept = config.train.keep_checkpoints + bool(config.probe.data)  # the best may be an older one
    final = others + min(written, kept) * writes.checkpoint_bytes + writes.result_bytes
    # The oldest checkpoint is deleted only once the new one is complete.
    before_pruning = others + min(written, kept + 1) * writes.checkpoint_bytes
    return {
        "stored_bytes": sum(stored.values()),
        "storage_bytes": final,
        "peak_storage_bytes": max(final, before_pruning),
        "checkpoint_bytes": writes.checkpoint_bytes,
    }


def _peak_memory(timings: list[StepTiming], world: World) -> dict[str, Any]:
    """Returns the most memory that any one worker has used, on its host and on its GPU."""
    unit = 1 if sys.platform == "darwin" else 1024
    host = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    host += max((timing.loader_bytes for timing in timings), default=0)
    used = capacity = None
    if world.device.type == "cuda":
        used = max(world.gather(torch.cuda.max_memory_reserved(world.device)))
        capacity = min(world.gather(torch.cuda.get_device_properties(world.device).total_memory))
    return {
        "memory_bytes": max(world.gather(host)),
        "gpu_memory_bytes": used,
        "gpu_capacity_bytes": capacity,
    }


def _will_try_compiling(steps: int, seconds: float, config: Config, world: World) -> bool:
    """True if `train.compile=auto` would start its trial, for so many eager steps and seconds."""
    train = config.train
    passes = micro_batches(train.batch_size, train.device_batch_size, world.size, world.rank)
    return (
        train.compile == "auto"
        and not train.compiles
        and world.device.type in auto_compile.TRIAL_DEVICES
        and steps * len(passes) >= auto_compile.MIN_PASSES
        and seconds >= auto_compile.MIN_EAGER_SECONDS
    )
