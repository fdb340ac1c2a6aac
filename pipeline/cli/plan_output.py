"""Formats the result of `virtex pretrain --plan` as text for a person."""

from typing import Any

from pipeline.errors import count_with_noun
from pipeline.manage.disk.removal import format_bytes

_PARTS = {"start_up": "start-up"}


def format_plan(plan: dict[str, Any]) -> str:
    """Returns a run's steps, speed, time, memory and storage, and what may change them."""
    name, stored = plan["name"], format_bytes(plan["storage_bytes"])
    if plan["status"] == "finished":
        return f'Run "{name}" has already finished ({plan["step"]:,} steps, {stored}).'
    workers = count_with_noun(plan["workers"], "GPU" if plan["device"] == "gpu" else "CPU worker")
    parts = [
        f"{_PARTS.get(part, part)} {_format_seconds(seconds)}"
        for part, seconds in plan["seconds_by_part"].items()
        if seconds
    ]
    peak = format_bytes(plan["peak_storage_bytes"])
    rows = {
        "Steps": _format_steps(plan),
        "Speed": _format_speed(plan),
        "Time": f"about {_format_seconds(plan['seconds'])} ({', '.join(parts)})",
        "Memory": _format_memory(plan),
        "Storage": f"{stored} at the end, {peak} at the peak",
        "Cache": plan["cache_bytes"] and f"up to {format_bytes(plan['cache_bytes'])} on each node",
    }
    lines = [f"  {label:<9}{text}" for label, text in rows.items() if text]
    action = "start" if plan["status"] == "new" else "resume"
    following = f"Nothing was trained. To {action} the run, repeat the command without --plan."
    title = f'Plan for run "{name}" on {workers}, in {plan["precision"]}'
    return "\n".join([title, *lines, *_notes(plan), following])


def _format_steps(plan: dict[str, Any]) -> str:
    """Returns the run's length, what is left of it, and its gradient accumulation."""
    epochs = plan["steps"] * plan["batch_size"] / plan["train_images"]
    text = f"{plan['steps']:,} ({epochs:,.1f} epochs), with batch size {plan['batch_size']:,}"
    if plan["accumulation"] > 1:
        text += f", in micro-batches of {plan['device_batch']}"
    if plan["status"] == "new":
        return text
    return f"{text}; {plan['steps_left']:,} are left after step {plan['step']:,}"


def _format_speed(plan: dict[str, Any]) -> str:
    """Returns the images per second at each image size."""
    return ", then ".join(
        f"{each['images_per_second']:,.{1 if each['images_per_second'] < 100 else 0}f} images/s "
        f"at {each['size']} px"
        for each in plan["image_sizes"]
    )


def _format_memory(plan: dict[str, Any]) -> str:
    """Returns one worker's peak memory."""
    host = f"{format_bytes(plan['memory_bytes'])} of RAM per worker"
    if plan["gpu_memory_bytes"] is None:
        return host
    used, capacity = (format_bytes(plan[k]) for k in ("gpu_memory_bytes", "gpu_capacity_bytes"))
    return f"{used} of each GPU's {capacity}, and {host}"


def _notes(plan: dict[str, Any]) -> list[str]:
    """Returns a line for each thing that the figures do not show."""
    notes = {
        "sharded": f'The data is now sharded as "{plan["dataset"]}", which the run will reuse.',
        "loader_limited": "The loader limits the speed. Give it more cores, or shard with --size.",
        "will_try_compiling": "The steps were timed without compilation. The run will try it, "
        "and may then be faster. To time that, add train.compile=true.",
        "keeps_best": "The storage is an upper bound: each new best probe adds a checkpoint.",
        "may_stop_early": "probe.patience may end the run sooner.",
    }
    return [text for key, text in notes.items() if plan[key]]


def _format_seconds(seconds: float) -> str:
    """Returns a duration in the largest unit that it has two of, such as "3.5 h"."""
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"
