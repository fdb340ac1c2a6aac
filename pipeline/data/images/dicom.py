"""Reads the pixels of DICOM files with pydicom, which the `dicom` extra installs."""

import io
import re
import warnings
from typing import Any

import numpy as np
from PIL import Image

from pipeline.data.images.deep_images import DeepImage
from pipeline.data.images.value_range import ValueRange
from pipeline.errors import UsageError

SIGNATURE = re.compile(rb".{128}DICM|\x08\0[\0-\x16]\0(?:[A-Z]{2}|.\0\0\0)", re.DOTALL)
"""The start of a file. Old ones have no preamble, and open with an element of group 8."""

_CALIBRATED = ("CT", "PT")
"""The modalities whose values mean the same in every file, so that one range serves them all."""
_X_RAYS = ("CR", "DX", "MG")
"""The modalities whose values fill their bits, of which devices have different numbers."""


def dicom_size(content: bytes) -> tuple[int, int]:
    """Returns a DICOM image's width and height, or raises ValueError if the file has no image."""
    with warnings.catch_warnings(action="ignore"):  # of tags that break the standard
        file = _parse(content, stop_before_pixels=True)
        return int(file.Columns), int(file.Rows)


def read_dicom(content: bytes) -> Image.Image | DeepImage:
    """Reads the first frame of a DICOM file, with its rescale slope and intercept applied."""
    with warnings.catch_warnings(action="ignore"):
        file = _parse(content, stop_before_pixels=False)
        image = _with_meaning(_first_frame(file), file)
    if image.samples.dtype == np.uint8 and image.declared:
        return image.to_8_bits(image.declared)
    return image


def _with_meaning(stored: np.ndarray, file: Any) -> DeepImage:
    """Returns a frame's stored values as the file's tags say to show them."""
    from pydicom.pixels import apply_color_lut, apply_modality_lut

    kind = file.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        return DeepImage(colours, (0.0, 65535.0 if colours.max() > 255 else 255.0))
    if stored.ndim == 3:
        return DeepImage(stored, (0.0, 2.0**file.BitsStored - 1))
    values = apply_modality_lut(stored, _frame_tags(file, "PixelValueTransformationSequence"))
    is_plain = stored.dtype.kind == "u" and np.array_equal(values, stored)
    values = stored if is_plain else values.astype(np.float32)
    return DeepImage(values[..., None], _declared_range(file, is_plain), kind == "MONOCHROME1")


def _parse(content: bytes, *, stop_before_pixels: bool) -> Any:
    """Returns the tags of a DICOM image. Raises UsageError if pydicom is not installed."""
    try:
        import pydicom
    except ImportError as error:
        raise UsageError(
            "Some of the images are DICOM files, and reading them needs pydicom. Run "
            "`pip install 'virtex-pipeline[dicom]'`."
        ) from error
    file = pydicom.dcmread(io.BytesIO(content), stop_before_pixels=stop_before_pixels, force=True)
    if not (file.get("Rows") and file.get("Columns")):
        raise ValueError("it is a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:  # uncompressed, and little endian by SIGNATURE
        file.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    return file


def _first_frame(file: Any) -> np.ndarray:  # (height, width) or (height, width, 3)
    """Returns the stored values. imagecodecs decodes what pydicom would need more plugins for."""
    import imagecodecs
    from pydicom import encaps, pixels, uid

    syntax = file.file_meta.TransferSyntaxUID
    decode: Any
    if syntax in uid.JPEGLSTransferSyntaxes:
        decode = imagecodecs.jpegls_decode
    elif syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K):
        decode = imagecodecs.jpeg2k_decode
    elif syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) or (
        syntax == uid.JPEGExtended12Bit and file.BitsStored > 8
    ):
        decode = imagecodecs.jpeg_decode
    else:
        return pixels.pixel_array(file, index=0)
    frames = int(file.get("NumberOfFrames") or 1)
    stored = decode(encaps.get_frame(file.PixelData, 0, number_of_frames=frames))
    if file.PhotometricInterpretation == "YBR_FULL":
        return pixels.convert_color_space(stored, "YBR_FULL", "RGB")
    unused = max(8 * stored.itemsize - file.BitsStored, 0)
    kind = "i" if file.PixelRepresentation else "u"
    return np.asarray((stored << unused).view(f"{kind}{stored.itemsize}") >> unused)


def _frame_tags(file: Any, sequence: str) -> Any:
    """Returns the tags of the first frame that an enhanced file keeps in this sequence.

    Other files have them at the top.
    """
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if file.get(groups) and (found := file.get(groups)[0].get(sequence)):
            return found[0]
    return file


def _declared_range(file: Any, is_plain: bool) -> ValueRange | None:
    """Returns the file's first window, or the range of its bits; None if neither applies.

    `is_plain` says that the values are unsigned, and as stored.
    """
    modality, of_bits = file.get("Modality"), (0.0, 2.0 ** file.get("BitsStored", 32) - 1)
    if is_plain and file.BitsStored <= 8:
        return of_bits
    window = _frame_tags(file, "FrameVOILUTSequence")
    centre, width = (np.ravel(window.get(tag) or 0)[0] for tag in ("WindowCenter", "WindowWidth"))
    if width > 1 and modality not in _CALIBRATED:
        return float(centre - width / 2), float(centre + width / 2 - 1)
    return of_bits if is_plain and modality in _X_RAYS and file.BitsStored < 16 else None
