"""ray job submit -- python jobs/shard.py, with the arguments of `virtex shard`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["shard", *sys.argv[1:]]))
