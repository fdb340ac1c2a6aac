"""Images of more than 8 bits, unusual TIFF layouts, and the range that scales them."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from pipeline.data.images import decoding as images
from pipeline.data.images.decoding import BadImageError, decode, encode_for_shard, undeclared_span
from pipeline.data.images.value_range import choose_range, estimate_range
from tests.support.sources import RAMP, assert_ramp, deep_ramp, encoded, tiff

TWELVE = (4095 * RAMP).round().astype("uint16")
RGB = np.dstack([TWELVE] * 3)
EIGHT = (255 * RAMP).round().astype("uint8")


def png(samples, significant_bits=None):
    content = bytes(imagecodecs.png_encode(samples))
    if not significant_bits:
        return content
    chunk = b"sBIT" + bytes([significant_bits])
    return content[:33] + b"\0\0\0\1" + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


def pnm(kind, maxval, samples):
    text = " ".join(map(str, samples.flat)).encode()
    body = text if kind < 4 else samples.astype(">u2").tobytes()
    return b"P%d\n# made by a camera\n64 48\n%d\n" % (kind, maxval) + body


def fits(samples):
    cards = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": 2, "NAXIS1": 64, "NAXIS2": 48, "BZERO": 32768}
    header = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
    return header.ljust(2880).encode() + (samples[::-1].astype(int) - 32768).astype(">i2").tobytes()


def with_corner(samples, value):
    changed = samples.copy()
    changed[-8:, :8] = value
    return changed


UNDECLARED = {
    "12 bits in a PNG": png(TWELVE),
    "16 bits in a PNG": png(TWELVE * 16),
    "RGB PNG": png(RGB),
    "RGBA PNG": png(np.dstack([RGB, np.full_like(TWELVE, 65535)])),
    "grey and alpha PNG": png(np.dstack([TWELVE, np.full_like(TWELVE, 65535)])),
    "big-endian TIFF": tiff(TWELVE, byteorder=">"),
    "RGB TIFF": tiff(RGB, compression="lzw"),
    "planar TIFF": tiff(np.stack([TWELVE] * 3), photometric="rgb", planarconfig="separate"),
    "MinIsWhite": tiff(4095 - TWELVE, photometric="miniswhite"),
    "near infrared": tiff(np.dstack([RGB, 0 * TWELVE]), photometric="rgb", extrasamples=[0]),
    "four grey bands": tiff(
        np.dstack([RGB, 0 * TWELVE]), photometric="minisblack", planarconfig="contig"
    ),
    "unit floats": deep_ramp(1, dtype="float32"),
    "half floats": deep_ramp(1, dtype="float16"),
    "reflectance": deep_ramp(1e4, dtype="float64"),
    "Hounsfield units": deep_ramp(3000, -1000, "int16"),
    "signed bytes": tiff((EIGHT.astype(int) - 128).astype("int8")),
    "32 bits": deep_ramp(1e6, dtype="uint32"),
    "a narrow band": deep_ramp(31_000, 30_000),
    "NaN": tiff(with_corner(RAMP, np.nan)),
    "a fill value": tiff(with_corner(RAMP, -9999)),
    "hot pixels": tiff(with_corner(TWELVE, 65535)),
    "GDAL's no-data": tiff(with_corner(TWELVE, 6000), extratags=[(42113, "s", 0, "6000")]),
    "a default MaxSampleValue": tiff(TWELVE, extratags=[(281, "H", 1, 65535)]),
    "a default maxval": pnm(5, 65535, TWELVE),
    "JPEG 2000": bytes(imagecodecs.jpeg2k_encode(TWELVE)),
    "FITS": fits(TWELVE),
    "PFM": encoded(Image.fromarray(RAMP.astype("float32")), "PPM"),
}
DECLARED = {
    "PGM": pnm(5, 4095, TWELVE),
    "PPM": pnm(6, 4095, RGB),
    "text PGM": pnm(2, 4095, TWELVE),
    "sBIT, scaled": png(TWELVE * 16, 12),
    "sBIT, unscaled": png(TWELVE, 12),
    "MaxSampleValue": tiff(TWELVE, extratags=[(281, "H", 1, 4095)]),
    "SMinSampleValue": tiff(RAMP - 3, extratags=[(340, "d", 1, -3), (341, "d", 1, -2)]),
    "packed 12 bits": tiff(TWELVE, bitspersample=12),
    "OME": tiff(TWELVE, description='<Pixels SignificantBits="12"/>', metadata=None),
    "8-bit MinIsWhite": tiff(255 - EIGHT, photometric="miniswhite"),
    "8-bit near infrared": tiff(
        np.dstack([EIGHT] * 3 + [0 * EIGHT]), photometric="rgb", extrasamples=[0]
    ),
}


@pytest.mark.parametrize("short_side", [None, 36])
@pytest.mark.parametrize("name", UNDECLARED)
def test_an_estimated_range_shows_the_whole_ramp(name, short_side):
    value_range = estimate_range([undeclared_span(UNDECLARED[name])])
    image = decode(encode_for_shard(UNDECLARED[name], short_side)[0], value_range)
    assert image.height == (short_side or 48)
    assert_ramp(image)


@pytest.mark.parametrize("short_side", [None, 36])
@pytest.mark.parametrize("name", DECLARED)
def test_what_the_file_declares_comes_before_the_given_range(name, short_side):
    assert undeclared_span(DECLARED[name]) is None
    assert_ramp(decode(encode_for_shard(DECLARED[name], short_side)[0], (0, 7)))


def test_a_dark_png_with_scaled_values_stays_dark():
    assert_ramp(decode(png(TWELVE // 16 * 16, 12)), end=16)


def test_a_fourth_band_is_alpha_only_if_the_file_says_so():
    declared = tiff(np.dstack([EIGHT] * 3 + [0 * EIGHT]), photometric="rgb", extrasamples=[2])
    assert_ramp(decode(declared), start=255)
    assert_ramp(decode(declared.replace(struct.pack("<HH", 338, 3), struct.pack("<HH", 999, 3))))
    deep = tiff(np.dstack([RGB, 0 * TWELVE]), photometric="rgb", extrasamples=[2])
    assert_ramp(decode(deep, (0, 4095)), start=255)


def test_a_deep_image_is_turned_upright_also_when_shrunk():
    turned = tiff(np.rot90(TWELVE), extratags=[(274, "H", 1, 6)])
    assert_ramp(decode(turned, (0, 4095)))
    assert_ramp(decode(encode_for_shard(turned, 36)[0], (0, 4095)))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            tiff(np.zeros((8, 8, 13), "uint16"), photometric="minisblack", planarconfig="contig"),
            "TIFF with 13 bands of uint16",
        ),
        (tiff(np.zeros((8, 8), "complex64")), "TIFF with 1 band of complex64"),
        (bytes(imagecodecs.jpeg8_encode(TWELVE, bitspersample=12)), "JPEG.*12-bit"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "PostScript"),
        (bytes(128) + b"DICM", "DICOM"),
        (png(TWELVE)[:-60], "cannot be decoded"),
    ],
    ids=range(6),
)
def test_an_unreadable_layout_is_refused_as_what_it_is(content, said):
    with pytest.raises(BadImageError, match=said):
        decode(content)


def test_one_range_keeps_a_dark_image_darker_than_a_bright_one():
    dark, bright = deep_ramp(1023), deep_ramp(4000)
    value_range = estimate_range([undeclared_span(dark), undeclared_span(bright)])
    assert value_range == (0, 4095)
    assert_ramp(decode(dark, value_range), end=64)


@pytest.fixture
def logged(monkeypatch):
    messages = []
    for module in ("decoding", "value_range"):
        warning = f"pipeline.data.images.{module}.log.warning"
        monkeypatch.setattr(warning, lambda text, *values: messages.append(text % values))
    images._warn_of_blank_image.cache_clear()
    return messages


@pytest.mark.parametrize("wrong", [(0, 65535), (0, 1), (0, 255), (5000, 6000)])
def test_a_range_that_flattens_an_image_is_warned_of(logged, wrong):
    choose_range((0, 4095), [(0, 4095)], "photos")
    assert not logged
    choose_range(wrong, [(0, 4095)], "photos")
    assert "1 of 1 image" in logged[0] and "data.value_range" in logged[0]


def test_a_blank_image_that_no_sample_held_is_warned_of_once(logged):
    decode(deep_ramp(), (0, 4095))
    assert not logged
    decode(deep_ramp(), (0, 65535)), decode(deep_ramp(2000), (0, 65535))
    assert len(logged) == 1 and "data.value_range" in logged[0]


def test_the_real_micrograph_is_not_black(real_data):
    content = (real_data("microscopy") / "speckles.tif").read_bytes()
    pixels = np.asarray(decode(content))
    assert (pixels.min(), pixels.max()) == (39, 255)  # 628 to 4095, the top that it declares


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_8_bit_images_decode_as_pillow_shows_them_on_white(kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 4), "uint8"))
    compared = 0
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK"):
        for orientation in range(9):
            (exif := Image.Exif())[274] = orientation
            try:
                content = encoded(noise.convert(mode), kind, exif=exif)
            except (OSError, ValueError):  # the format lacks this mode
                continue
            for upright in (True, False):
                expected = Image.open(io.BytesIO(content))
                expected.load()
                if upright:
                    expected = ImageOps.exif_transpose(expected)
                white = Image.new("RGBA", expected.size, "white")
                expected = Image.alpha_composite(white, expected.convert("RGBA")).convert("RGB")
                assert np.array_equal(decode(content, upright=upright), expected)
                compared += 1
    assert compared >= 72
