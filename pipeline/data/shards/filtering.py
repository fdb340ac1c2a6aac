"""Moved."""

from pipeline.data.image_set import ALWAYS_TOLERATED as ALWAYS_TOLERATED
