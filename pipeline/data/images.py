"""Decoding images, and telling why one cannot be decoded."""

import io

from PIL import Image, ImageOps

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 1_000_000_000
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
IMAGE_SUFFIXES = (
    *(f".{ending}" for ending in _EXTENSIONS.values()),
    ".jpeg",
    ".jfif",
    ".tif",
    ".pgm",
)


class BadImageError(Exception):
    """The message is the reason."""


def decode(content: bytes, *, upright: bool = True) -> Image.Image:
    """An RGB image. Boxes are drawn on the stored pixels, so detection passes `upright=False`."""
    return as_rgb(_load(content), upright=upright)


def as_rgb(image: Image.Image, *, upright: bool = True) -> Image.Image:
    """It may change the image that it is given."""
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


def dimensions(content: bytes) -> tuple[int, int]:
    """From the header alone."""
    return _open(content).size


def require_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImageError(f"{size:,} bytes is past the limit of {MAX_FILE_BYTES:,}")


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
    try:
        image = Image.open(io.BytesIO(content), formats=list(_EXTENSIONS))
    except Image.UnidentifiedImageError as error:
        raise BadImageError(f"not an image of a known type ({', '.join(_EXTENSIONS)})") from error
    except Exception as error:  # each decoder raises its own types
        raise BadImageError(f"cannot be decoded: {error}") from error
    if image.width * image.height > MAX_PIXELS:
        size = f"{image.width}×{image.height}"
        raise BadImageError(f"{size} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def _load(content: bytes) -> Image.Image:
    image = _open(content)
    try:
        image.load()
    except Exception as error:
        raise BadImageError(f"cannot be decoded: {error}") from error
    return image
