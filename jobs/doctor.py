"""ray job submit -- python jobs/doctor.py, with the arguments of `virtex doctor`."""

import sys

from pipeline.cli import main

if __name__ == "__main__":
    sys.exit(main(["doctor", *sys.argv[1:]]))
