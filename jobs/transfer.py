"""ray job submit -- python jobs/transfer.py, with the arguments of `virtex transfer`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["transfer", *sys.argv[1:]]))
