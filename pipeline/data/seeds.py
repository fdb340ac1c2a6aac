"""All randomness is a function of the seed and a position, so none of it is ever stored."""

import zlib

import numpy as np


def generator(purpose: str, *position: int) -> np.random.Generator:
    """The same stream for the same arguments, and an independent one for any others."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), len(position), *position])


def seed_for(purpose: str, *position: int) -> int:
    """For libraries that draw from a global generator."""
    return int(generator(purpose, *position).integers(2**32))
