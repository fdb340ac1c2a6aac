from pipeline.runtime.sizing import LIMITS_VARIABLE, parse_limits  # noqa: F401
