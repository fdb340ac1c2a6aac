from pipeline.cluster.tuning import run_trials_with_tune  # noqa: F401
