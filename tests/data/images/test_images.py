"""The limit on an image's pixels is ours, and Pillow's is left to the importing program."""

import io
import struct
import subprocess
import sys

import pytest
from PIL import Image

from pipeline.data.images.decoding import BadImageError, decode


def test_importing_keeps_the_programs_pillow_limit():
    program = (
        "from PIL import Image; Image.MAX_IMAGE_PIXELS = 123; "
        "import pipeline.data.images.decoding; "
        "print(Image.MAX_IMAGE_PIXELS)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "123\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9000, 10_000, 20_000])  # Pillow would accept, warn, raise
@pytest.mark.parametrize(("kind", "layout", "offset"), [("BMP", "<ii", 18), ("GIF", "<HH", 6)])
def test_a_huge_image_gets_our_message_and_no_warning(side, kind, layout, offset):
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, kind)
    struct.pack_into(layout, file.getbuffer(), offset, side, side)
    with pytest.raises(BadImageError, match=f"{side}×{side}.*80,000,000"):
        decode(file.getvalue())
