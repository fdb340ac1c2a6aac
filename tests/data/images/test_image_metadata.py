"""Odd EXIF or XMP never rejects an image, and the orientation in it still applies."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from pipeline.data.images.decoding import decode, encode_for_shard
from tests.support.sources import encoded, tiff

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WIDE = Image.new("RGB", (64, 32), "red")
TURNED = struct.pack("<HHI4s", 274, 3, 1, b"\6")
XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/>\xff\xfe'


def exif(*entries):
    return (
        b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    )


ODD = {
    "resolution as text": exif(TURNED, struct.pack("<HHI4s", 282, 2, 3, b"72")),
    "one letter": exif(
        TURNED, struct.pack("<HHI4s", 282, 2, 2, b"7"), struct.pack("<HHI4s", 296, 3, 1, b"\2")
    ),
    "a tag that points nowhere": exif(struct.pack("<HHII", 271, 2, 99, 10**6), TURNED),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("name", ODD)
def test_the_orientation_beside_an_odd_tag_applies(kind, name):
    content = encoded(WIDE, kind, exif=ODD[name])
    assert decode(content).size == (32, 64)
    assert decode(content, upright=False).size == (64, 32)
    assert decode(encode_for_shard(content, 16)[0]).size == (16, 32)


def test_xmp_gives_the_orientation_if_the_exif_is_unreadable():
    broken = b"Exif\0\0\x05" + bytes(7)
    assert decode(encoded(WIDE, exif=broken, dpi=(72, 72))).size == (64, 32)
    assert decode(encoded(WIDE, exif=broken, xmp=XMP)).size == (32, 64)


def test_a_png_with_a_damaged_or_huge_metadata_chunk_decodes():
    content = encoded(WIDE, "PNG", exif=exif(TURNED) + b"abc")
    assert decode(content.replace(b"abc", b"abd")).size == (32, 64)
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    assert decode(encoded(WIDE, "PNG", pnginfo=info)).size == (64, 32)


@pytest.mark.parametrize(
    "xmp", [(700, "s", 0, "<x/>"), (700, "H", 2, (1, 2)), (34665, "s", 0, "x")]
)
def test_a_tiff_with_metadata_of_the_wrong_type_decodes(xmp):
    content = tiff(np.asarray(WIDE), extratags=[(274, "H", 1, 6), (65000, *xmp[1:])])
    image = decode(content.replace(struct.pack("<H", 65000), struct.pack("<H", xmp[0]), 1))
    assert (image.size, image.getpixel((0, 0))) == ((32, 64), (255, 0, 0))


@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]),
    st.lists(
        st.tuples(
            st.sampled_from([274, 282, 296, 700, 34665]),
            st.integers(0, 13),
            st.integers(0, 5),
            st.binary(max_size=4),
        )
    ),
)
def test_no_exif_rejects_an_image(kind, entries):
    content = encoded(WIDE, kind, exif=exif(*(struct.pack("<HHI4s", *each) for each in entries)))
    assert sorted(decode(content).size) == [32, 64]


def test_avif_decodes_upright_even_with_damaged_exif():
    import pillow_avif  # noqa: F401

    (tags := Image.Exif()).update({274: 6, 271: "camera"})
    content = encoded(WIDE, "AVIF", exif=tags)
    assert encode_for_shard(content, None) == (content, "avif")
    for each in (content, content.replace(b"MM\0*", b"XX\0*").replace(b"II*\0", b"XX*\0")):
        assert decode(each).size == (32, 64)
        assert decode(each).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)
