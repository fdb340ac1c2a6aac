"""ray job submit -- python jobs/sweep.py, with the arguments of `virtex sweep`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
