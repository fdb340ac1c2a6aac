"""Generates "dead leaves" images: textured shapes that cover each other, as things in a photo do.

They need no download and have no licence. Adaptation keeps a backbone's features on them.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw

from pipeline.data.seeds import generator

SIDE = 112
"""They are drawn at this size at most, and enlarged for a backbone that takes more."""
LOWEST_RESOLUTION = 0.2
NOISE_PLANES = 256
_FILTER = Image.Resampling.BILINEAR


def dead_leaves(number: int, size: int) -> Image.Image:
    """Returns the image of this number, at a random resolution."""
    random = generator("dead leaves", number)
    image, *textures = (_texture(random) for _ in range(5))
    middle = random.uniform(0.35, 0.65, 2) * SIDE
    for leaf in range(random.integers(3, 30)):
        centre, radius = random.normal(middle, 0.18 * SIDE), 0.45 * SIDE / (1 + leaf) ** 0.6
        texture = textures[leaf % len(textures)].rotate(90 * int(random.integers(4)))
        image.paste(texture, mask=_outline(centre, radius, random))
    side = int(SIDE * LOWEST_RESOLUTION ** random.random())
    return image.resize((side, side), _FILTER).resize((size, size), _FILTER)


def _texture(random: np.random.Generator) -> Image.Image:
    """Returns noise in random colours."""
    planes = np.stack([_noise(int(number)) for number in random.integers(NOISE_PLANES, size=3)], -1)
    mixing = np.eye(3) * random.uniform(0, 0.6) + random.normal(0.5, 0.15, (3, 3))
    colour, contrast = random.normal(random.uniform(40, 210), 25, 3), random.uniform(10, 50)
    pixels = planes @ (contrast * mixing).astype(np.float32) + colour.astype(np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@cache
def _noise(number: int) -> np.ndarray:
    """Returns a plane of noise with variance 1, whose amplitude falls with the frequency."""
    random = generator("noise", number)
    slope, plane = random.uniform(0.3, 1.2), np.zeros((SIDE, SIDE), np.float32)
    for cells in (2, 4, 8, 16, 32, 64):
        octave = Image.fromarray(random.standard_normal((cells, cells), np.float32))
        plane += cells**-slope * np.asarray(octave.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    return plane / plane.std()


def _outline(centre: np.ndarray, radius: float, random: np.random.Generator) -> Image.Image:
    """Returns the mask of a polygon, or of a shape near an ellipse."""
    corners = int(random.choice([3, 4, 5, 8, 24]))
    angles = np.sort(random.uniform(0, 2 * np.pi, corners))
    radii = radius * (random.uniform(0.6, 1.3, corners) if corners < 24 else 1)
    offsets = radii * np.stack([np.cos(angles), random.uniform(0.4, 1.4) * np.sin(angles)])
    mask = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(mask).polygon((centre + offsets.T).ravel().tolist(), 255)
    return mask
