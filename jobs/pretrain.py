"""ray job submit -- python jobs/pretrain.py, with the arguments of `virtex pretrain`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
