"""ray job submit -- python jobs/run.py, with the arguments of `virtex run`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
