"""Writes DICOM files."""

import io

from pydicom import Dataset, FileMetaDataset, uid

PATIENT = "Doe^Jane"


def dicom(samples, syntax=uid.ExplicitVRLittleEndian, **tags):
    """A file with these grey or RGB samples and a patient's name. `tags` replace its own."""
    file, content = Dataset(), io.BytesIO()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = syntax
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    file.PatientName = PATIENT
    file.Rows, file.Columns = samples.shape[:2]
    file.SamplesPerPixel, file.PlanarConfiguration = 3 if samples.ndim == 3 else 1, 0
    file.PhotometricInterpretation = "RGB" if samples.ndim == 3 else "MONOCHROME2"
    file.BitsAllocated = file.BitsStored = 8 * samples.itemsize
    file.PixelRepresentation = int(samples.dtype.kind == "i")
    file.PixelData = samples.tobytes()
    file.update(tags)
    file.save_as(content, enforce_file_format=True)
    return content.getvalue()
