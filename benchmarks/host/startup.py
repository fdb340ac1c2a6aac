"""The time of `virtex pretrain` with one worker, from an empty storage, against a release.

A CPU spends most of the recipe `demo` on the training steps, so a further row leaves them out, as
if the device took no time.
"""

import json
import os
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from benchmarks.host.commands import RELEASE, TODAY, Cost, check_out_release, time_command
from benchmarks.host.table import Options, Row

DEMO_ROUNDS = 1
"""One round of the demo takes minutes."""


@dataclass(frozen=True)
class TimedRun:
    """What one run cost, and the weights that it ended with."""

    cost: Cost
    step_seconds: float
    weights: dict[str, bytes]


def measure(options: Options) -> list[Row]:
    """Returns the wall and CPU time of the recipe `smoke`, and unless `small`, of the demo."""
    if not (release := check_out_release(options.scratch / "release")):
        return []
    rows = compare("smoke", release, options.scratch, options.rounds)[:2]
    return rows if options.small else rows + compare("demo", release, options.scratch, DEMO_ROUNDS)


def compare(recipe: str, release: Path, scratch: Path, rounds: int) -> list[Row]:
    """Runs the release's version of a recipe with the release's code and with today's, in turns."""
    file = release / f"pipeline/recipes/{recipe}.yaml"
    runs: dict[Path, list[TimedRun]] = {release: [], TODAY: []}
    for number in range(rounds):
        for code in (release, TODAY)[:: -1 if number % 2 else 1]:
            runs[code].append(_run(code, file, scratch / "store"))
    sides = runs[release], runs[TODAY]
    same = all(run.weights == sides[0][0].weights for side in sides for run in side)
    wall = [[run.cost.wall for run in side] for side in sides]
    cpu = [[run.cost.cpu for run in side] for side in sides]
    host = [[run.cost.wall - run.step_seconds for run in side] for side in sides]
    steps = [statistics.median(run.step_seconds for run in side) for side in sides]
    note = (
        f"before is {RELEASE}, which starts Ray. "
        f"The training steps run on the CPU, and take {steps[0]:.1f} s before "
        f"and {steps[1]:.1f} s now. The weights {'are the same' if same else 'DIFFER'}."
    )
    return [
        Row(f"{recipe}, wall s", wall[0], wall[1], note=note),
        Row(f"{recipe}, CPU s of all processes", cpu[0], cpu[1]),
        Row(f"{recipe} without the training steps, wall s", host[0], host[1]),
    ]


def _run(code: Path, recipe: Path, storage: Path) -> TimedRun:
    """Runs the recipe once, and deletes what it stored."""
    threads = f"cluster.cpus_per_worker={min(len(os.sched_getaffinity(0)), 8)}"  # they change bits
    cost = time_command(code, ["pretrain", "--recipe", recipe, "--name", "timed", threads], storage)
    folder = storage / "runs/timed"
    last_row = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    weights = {name: w.tobytes() for name, w in load_file(folder / "model.safetensors").items()}
    shutil.rmtree(storage)
    return TimedRun(cost, last_row["train_seconds"], weights)
