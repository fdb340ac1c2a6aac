"""Reads images of more than 8 bits, and TIFF layouts that Pillow would misread, as arrays."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as Tiff

from pipeline.data.images.metadata import orientation_of, remove_metadata
from pipeline.data.images.value_range import ValueRange

_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_ALPHA_KINDS = (1, 2)
_MIN_MAX_TAGS = ((340, 341), (280, 281))
"""SMinSampleValue and SMaxSampleValue, then MinSampleValue and MaxSampleValue."""
_ORIENTATION = 274
_GDAL_NO_DATA = 42113
_OUR_SOFTWARE = "virtex"
"""Marks our own TIFFs, whose range tags are always meant."""
_PNM_HEADER = re.compile(rb"P([2356])" + 3 * rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)" + rb"\s")
_PNG_BIT_DEPTH = 24
"""The offset of that field in a PNG file."""


@dataclass(frozen=True)
class DeepImage:
    """An image's samples as the file holds them, with what the file says about their meaning."""

    samples: np.ndarray  # (height, width, 1 or 3)
    declared: ValueRange | None = None
    inverted: bool = False
    """True if the lowest value is white."""
    alpha: np.ndarray | None = None  # (height, width), uint8
    orientation: int = 1

    def to_8_bits(self, value_range: ValueRange) -> Image.Image:
        """Maps the range linearly to 0..255. Values outside it are clipped, and NaN is black."""
        low, high = value_range
        exact = np.promote_types(self.samples.dtype, np.float32)
        scaled = (self.samples.astype(exact).clip(low, high) - low) / (high - low) * 255
        levels = np.nan_to_num(255 - scaled if self.inverted else scaled).round().astype(np.uint8)
        image = Image.fromarray(levels[..., 0] if levels.shape[2] == 1 else levels)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image

    def resize(self, size: tuple[int, int]) -> DeepImage:
        """Returns the image at another size, with values on the same scale."""

        def resize_band(band: np.ndarray) -> np.ndarray:
            floats = Image.fromarray(band.astype(np.float32))
            resized = np.asarray(floats.resize(size, Image.Resampling.BILINEAR))
            return (resized if band.dtype.kind == "f" else resized.round()).astype(band.dtype)

        bands = [resize_band(band) for band in np.moveaxis(self.samples, 2, 0)]
        alpha = None if self.alpha is None else resize_band(self.alpha)
        return replace(self, samples=np.dstack(bands), alpha=alpha)

    def to_tiff(self) -> bytes:
        """Returns a TIFF file from which `read_tiff` gets this image back."""
        import tifffile

        bands, tags = self.samples, list[Any]([(_ORIENTATION, "H", 1, self.orientation)])
        grey = _MIN_IS_WHITE if self.inverted else _MIN_IS_BLACK
        if self.declared:
            tags += [
                (tag, "d", 1, end) for tag, end in zip(_MIN_MAX_TAGS[0], self.declared, strict=True)
            ]
        if self.alpha is not None:
            bands = np.dstack([bands, self.alpha])
        file = io.BytesIO()
        tifffile.imwrite(
            file,
            bands[..., 0] if bands.shape[2] == 1 else bands,
            photometric=_RGB if self.samples.shape[2] == 3 else grey,
            planarconfig="contig" if bands.shape[2] > 1 else None,
            extrasamples=None if self.alpha is None else ["unassalpha"],
            extratags=tags,
            compression="zlib",
            metadata=None,
            software=_OUR_SOFTWARE,
        )
        return file.getvalue()


def is_deep(header: Image.Image, content: bytes) -> bool:
    """True if Pillow has opened the file, and would lose or misread its values."""
    if isinstance(header, Tiff.TiffImageFile):
        tags = header.tag_v2
        if tags.get(Tiff.PHOTOMETRIC_INTERPRETATION, 0) not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
            return False
        undeclared_alpha = header.mode == "RGBA" and not tags.get(Tiff.EXTRASAMPLES)
        unsigned = set(tags.get(Tiff.SAMPLEFORMAT, (1,))) == {1}
        return undeclared_alpha or not unsigned or max(tags.get(Tiff.BITSPERSAMPLE, (1,))) > 8
    if header.format == "PNG":
        return content[_PNG_BIT_DEPTH] == 16
    if header.format == "PPM" and (match := _PNM_HEADER.match(content)):
        return int(match[4]) > 255
    return header.mode.startswith(("I", "F"))


def read_deep(header: Image.Image, content: bytes) -> DeepImage:
    """Reads a file for which `is_deep` holds."""
    if header.format == "TIFF":
        return read_tiff(content)
    if header.format == "PNG":
        return _read_png(header, content)
    if header.format == "FITS":
        return _read_fits(header, content)
    if header.format == "JPEG2000":  # Pillow would scale the values up to 16 bits
        import imagecodecs

        return DeepImage(np.atleast_3d(imagecodecs.jpeg2k_decode(content)))
    if match := _PNM_HEADER.match(content):
        return _read_pnm(match, content)
    return from_pillow(header)


def from_pillow(image: Image.Image) -> DeepImage:
    """Returns the samples of a Pillow image of mode `I`, `I;16` or `F`."""
    return DeepImage(np.asarray(image)[..., None], orientation=orientation_of(image))


def tiff_size(content: bytes) -> tuple[int, int]:
    """Returns a TIFF's width and height, or raises ValueError if we cannot read its layout."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        _colour_and_alpha_bands(page)
        return page.imagewidth, page.imagelength


def read_tiff(content: bytes) -> DeepImage:
    """Reads the first page of a TIFF, or raises ValueError if we cannot read its layout."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        colours, alpha = _colour_and_alpha_bands(page)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
        bands = np.concatenate(planes, axis=2)
        bands = bands.astype(np.uint8) if bands.dtype == bool else bands
        samples = bands[..., :colours]
        if _GDAL_NO_DATA in page.tags and (missing := samples == page.nodata).any():
            samples = np.where(missing, np.float32("nan"), samples)
        orientation = page.tags.valueof(_ORIENTATION)
        return DeepImage(
            samples,
            _declared_in_tiff(page, bands.dtype),
            page.photometric == _MIN_IS_WHITE,
            None if alpha is None else _alpha_to_8_bits(bands[..., alpha]),
            int(orientation) if isinstance(orientation, int) else 1,
        )


def _colour_and_alpha_bands(page: Any) -> tuple[int, int | None]:
    """Returns how many leading bands of a TIFF are shown, and the position of its alpha band.

    Raises ValueError, describing the layout, if the bands are neither grey nor RGB.
    """
    bands, extras = page.samplesperpixel, page.extrasamples
    first_extra = bands - len(extras)
    alpha = next((n for n, kind in enumerate(extras, first_extra) if kind in _ALPHA_KINDS), None)
    others = bands - (alpha is not None)
    numeric = page.dtype is not None and page.dtype.kind in "buif"
    if numeric and page.imagedepth == 1 and page.photometric <= _RGB and others in (1, 3, 4):
        return min(others, 3), alpha
    colours = getattr(page.photometric, "name", page.photometric)
    volume = f" and {page.imagedepth} slices" if page.imagedepth > 1 else ""
    raise ValueError(
        f"it is a TIFF with {bands} band{'s' * (bands != 1)}{volume} of "
        f"{page.dtype or f'{page.bitspersample} bits'} ({colours}), and only grey and RGB are "
        "read. Save one band or three, as integers or floats"
    )


def _declared_in_tiff(page: Any, dtype: np.dtype) -> ValueRange | None:
    """Returns the range that a TIFF's tags declare, or None.

    Tags that only repeat the range of the type say nothing: writers fill them in for any data.
    """
    whole = _type_range(dtype)
    for low_tag, high_tag in _MIN_MAX_TAGS:
        ends = page.tags.valueof(low_tag, 0), page.tags.valueof(high_tag)
        if all(np.asarray(end).dtype.kind in "uif" for end in ends):
            low, high = float(np.min(ends[0])), float(np.max(ends[1]))
            default = dtype.kind != "f" and high == whole[1] and low in (0, whole[0])
            if 0 < high - low < 1e30 and (not default or page.software == _OUR_SOFTWARE):
                return low, high
    if dtype.kind != "u":
        return None
    ome = re.search(r'SignificantBits="([1-9]\d?)"', page.description)
    bits = int(ome[1]) if ome else int(np.max(page.bitspersample))
    return (0.0, 2.0**bits - 1) if bits <= 8 or bits < 8 * dtype.itemsize else None


def _read_png(header: Image.Image, content: bytes) -> DeepImage:
    """Reads a 16-bit PNG."""
    import imagecodecs

    plain = remove_metadata(content)[0]
    bands = np.atleast_3d(imagecodecs.png_decode(plain))
    has_alpha = bands.shape[2] in (2, 4)
    samples = bands[..., :-1] if has_alpha else bands
    sbit = re.search(rb"\0\0\0[\1-\4]sBIT([\1-\x0f])", plain[: plain.find(b"IDAT")])
    return DeepImage(
        samples,
        _range_of_significant_bits(samples, sbit[1][0]) if sbit else None,
        alpha=_alpha_to_8_bits(bands[..., -1]) if has_alpha else None,
        orientation=orientation_of(header),
    )


def _range_of_significant_bits(samples: np.ndarray, bits: int) -> ValueRange:
    """Returns the range of a PNG with an sBIT chunk.

    The standard has the values scaled up to 16 bits, but some cameras store them as they are.
    """
    top = 2**bits - 1
    if samples.max() > top:
        return 0.0, 65535.0
    significant = samples >> (16 - bits)
    shifted = np.array_equal(significant << (16 - bits), samples)
    stretched = np.abs(significant * (65535 / top) - samples).max() <= 1
    return 0.0, 65535.0 if shifted or stretched else float(top)


def _read_pnm(header: re.Match[bytes], content: bytes) -> DeepImage:
    """Reads a PGM or PPM with two bytes a sample. Its maxval is its range, unless it is 65535."""
    kind, width, height, maxval = map(int, header.groups())
    shape, body = (height, width, 3 if kind in (3, 6) else 1), content[header.end() :]
    count = width * height * shape[2]
    if kind in (5, 6):
        values = np.frombuffer(body, ">u2", count).astype(np.uint16)
    else:
        values = np.array(re.sub(rb"#.*", b"", body).split()[:count]).astype(np.uint16)
    return DeepImage(values.reshape(shape), (0.0, float(maxval)) if maxval < 65535 else None)


def _read_fits(header: Any, content: bytes) -> DeepImage:
    """Reads a FITS file of more than 8 bits, whose byte order and scale Pillow ignores."""
    codec, _, offset, _ = header.tile[0]
    if codec != "raw":
        raise ValueError("it is a compressed FITS file. Unpack it with funpack")
    cards = dict(re.findall(rb"(BITPIX|BZERO|BSCALE) *= *([-+.\dE]+)", content[:offset]))
    bits, (width, height) = int(cards[b"BITPIX"]), header.size
    kind = f">{'f' if bits < 0 else 'i'}{abs(bits) // 8}"
    stored = np.frombuffer(content, kind, width * height, offset).reshape(height, width, 1)[::-1]
    values = stored * float(cards.get(b"BSCALE", 1)) + float(cards.get(b"BZERO", 0))
    return DeepImage(values.astype(np.float32))


def _alpha_to_8_bits(alpha: np.ndarray) -> np.ndarray:
    """Scales an alpha band to uint8. Opaque is the top of the bit depth that its values need."""
    values = np.nan_to_num(alpha.astype(np.float32), posinf=0).clip(0)
    bits = max(int(values.max()).bit_length(), 1 if alpha.dtype.kind == "f" else 8)
    return (values * (255 / (2**bits - 1))).clip(0, 255).round().astype(np.uint8)


def _type_range(dtype: np.dtype) -> ValueRange:
    """Returns the range of an integer type, or 0 to 1 for floats."""
    if dtype.kind == "f":
        return 0.0, 1.0
    return float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
