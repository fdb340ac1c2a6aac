from pipeline.cluster.compute import choose_compute
from pipeline.runtime.compute import Compute


def RayCompute(lone: bool) -> Compute:
    return choose_compute(False, lone=lone)
