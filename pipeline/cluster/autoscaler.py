"""The most that an autoscaler may provide, which Ray's own do not tell a job."""

import os
import re

import ray

from pipeline.errors import UsageError

LIMITS_VARIABLE = "VIRTEX_AUTOSCALER_LIMITS"


def autoscaler_limits() -> dict[str, int] | None:
    """None if no autoscaler is known of. Some hosted platforms report theirs to Ray."""
    if stated := os.environ.get(LIMITS_VARIABLE, "").strip():
        return parse_limits(stated)
    reported: dict[str, int] | None
    reported = ray._private.state.state.get_max_resources_from_cluster_config()
    return reported


def parse_limits(text: str) -> dict[str, int]:
    parts = [part for part in re.split(r"[,;]|(?<=\d)\s", text.upper()) if part.strip()]
    matches = [re.fullmatch(r"\s*([CG]PU)S?\s*[=:]\s*(\d{1,9})\s*", part) for part in parts]
    limits = {match[1]: int(match[2]) for match in matches if match}
    if not limits or len(limits) != len(parts):
        raise UsageError(
            f'{LIMITS_VARIABLE} is "{text}". Give the totals of the cluster at its largest, each '
            "once, such as GPU=32,CPU=320."
        )
    return limits
