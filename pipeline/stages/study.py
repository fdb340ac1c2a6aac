"""`virtex run`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.errors import UsageError
from pipeline.recipes.files import Recipe
from pipeline.runs.lease import lease
from pipeline.runs.studies import StudyFolder
from pipeline.stages.compute import Compute, Placement
from pipeline.stages.graph import (
    CACHED,
    DONE,
    FAILED,
    PENDING,
    Stage,
    State,
    first_states,
    run_stages,
)
from pipeline.stages.study_plan import plan_study
from pipeline.storage import Location, explained_access, require_writable


def study(
    recipe: Recipe, storage: Location, compute: Compute, name: str | None, *, plan_only: bool
) -> dict[str, Any]:
    folder = StudyFolder(storage, name or f"study-{recipe.built_in}")
    if plan_only:
        with explained_access(storage, "read the storage"):
            storage.names()
    else:
        require_writable(storage)
    plan = plan_study(recipe, storage, dry=plan_only)
    states = first_states(plan.stages)
    if not plan_only:
        pending = [stage for stage in plan.stages if states[stage.name].status == PENDING]
        shares = _shares(pending, compute)
        if any(stage.config for stage in pending):
            compute.require_shared(storage, *plan.roots)
        with lease(folder.location, f'study "{folder.name}"'):
            states = run_stages(
                plan.stages,
                shares,
                compute,
                lambda now: folder.write_stages(_listed(plan.stages, now)),
            )
    finished = [each for each in plan.stages if states[each.name].status in (DONE, CACHED)]
    results = {stage.name: stage.stored() or {} for stage in finished}
    stages = [
        row | {"metrics": results.get(row["name"], {}).get("metrics", {})}
        for row in _listed(plan.stages, states)
    ]
    return {
        "name": folder.name,
        "stages": stages,
        "report": results.get(plan.stages[-1].name, {}).get("html"),
        "failed": sum(state.status == FAILED for state in states.values()),
    }


def _shares(stages: Sequence[Stage], compute: Compute) -> dict[str, float]:
    """Refuses a stage that the cluster can never hold."""
    placements: dict[str, Placement] = {}
    for stage in stages:
        try:
            placements |= {stage.name: compute.place(stage.config)} if stage.config else {}
        except UsageError as error:
            raise UsageError(f"{stage.label}: {error}") from error
    # Sharding wants the CPUs, which training leaves free only where it has GPUs.
    others = 0.0 if any(each.gpu for each in placements.values()) else 1.0
    return {s.name: placements[s.name].share if s.config else others for s in stages}


def _listed(stages: Sequence[Stage], states: Mapping[str, State]) -> list[dict[str, Any]]:
    return [
        {
            "name": stage.name,
            "label": stage.label,
            "needs": list(stage.needs),
            "status": states[stage.name].status,
            "error": states[stage.name].error,
        }
        for stage in stages
    ]
