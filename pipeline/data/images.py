"""Decoding images, and telling why one cannot be decoded."""

import io

from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
Image.MAX_IMAGE_PIXELS = None  # our own limit comes first, with a clearer message

# Pillow would hand some other formats to outside programs.
_EXTENSIONS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tiff",
    "PPM": "ppm",
}
IMAGE_SUFFIXES = (".jpeg", ".tif", ".pgm", *(f".{ending}" for ending in _EXTENSIONS.values()))


class BadImageError(Exception):
    """The message is the reason."""


def decode(content: bytes, *, upright: bool = True) -> Image.Image:
    """An RGB image. Boxes are drawn on the stored pixels, so detection passes `upright=False`."""
    image = _load(content)
    if upright:
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:  # damaged EXIF raises many types
            raise BadImageError(f"its EXIF data cannot be read: {error}") from error
    if image.mode.startswith("I"):  # 16 bits a pixel, which convert() would clip to white
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def for_storage(content: bytes, short_side: int | None) -> tuple[bytes, str]:
    """The bytes to store, proven to decode, and the extension of their true type."""
    image = decode(content)
    if short_side is None or min(image.size) <= short_side:
        # A camera's JPEG with several frames reports itself as MPO.
        return content, _EXTENSIONS.get(_open(content).format or "", "jpg")
    scale = short_side / min(image.size)
    size = round(image.width * scale), round(image.height * scale)
    smaller = io.BytesIO()
    image.resize(size, Image.Resampling.BICUBIC).save(smaller, "JPEG", quality=95)
    return smaller.getvalue(), "jpg"


def _open(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=list(_EXTENSIONS))


def _load(content: bytes) -> Image.Image:
    try:
        image = _open(content)
        if image.width * image.height <= MAX_PIXELS:
            image.load()
            return image
    except Image.UnidentifiedImageError as error:
        raise BadImageError(f"not an image of a known type ({', '.join(_EXTENSIONS)})") from error
    except Exception as error:  # each decoder raises its own types
        raise BadImageError(f"cannot be decoded: {error}") from error
    raise BadImageError(f"{image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
