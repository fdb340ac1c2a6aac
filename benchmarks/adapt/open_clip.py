"""Starts open_clip's trainer. The first argument is a folder of model configs for it."""

import sys

import open_clip
from open_clip_train.main import main

if __name__ == "__main__":
    open_clip.add_model_config(sys.argv[1])
    main(sys.argv[2:])
