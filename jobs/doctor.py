"""Runs `virtex doctor` as a Ray job: ray job submit -- python jobs/doctor.py ARGUMENTS."""

import os
import sys

from pipeline.cli import main

if __name__ == "__main__":
    os.environ["RAY_ADDRESS"] = os.environ.get("RAY_ADDRESS") or "local"  # always on Ray
    sys.exit(main(["doctor", *sys.argv[1:]]))
