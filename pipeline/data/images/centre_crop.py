"""The centre crop of evaluation. Exported MLflow models hold a copy, so it needs only Pillow."""

import math

from PIL import Image

MAX_RESIZED_PIXELS = 2**26
"""A very thin image would be larger than this if it were resized whole."""


def centre_crop(image: Image.Image, size: int, share: float, whole_pixels: bool) -> Image.Image:
    """Returns the central square that covers `share` of the short side, resized to `size`.

    With `whole_pixels` the square is the one that torchvision and timm take, which resize the image
    and then crop it. That moves it by up to a pixel, and features notice.
    """
    if not whole_pixels:
        side = min(image.size) * share
        left, top = (image.width - side) / 2, (image.height - side) / 2
        box = left, top, left + side, top + side
        return image.resize((size, size), Image.Resampling.BILINEAR, box)
    width, height = (math.floor(size / share) * side // min(image.size) for side in image.size)
    if width * height > MAX_RESIZED_PIXELS:
        return centre_crop(image, size, share, whole_pixels=False)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return resized.crop((left, top, left + size, top + size))
