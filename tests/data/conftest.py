import pytest

from tests.support.sources import picture, write_files


@pytest.fixture
def photos(tmp_path):
    """Holds a.jpg, b.jpg and c.jpg, which are the pictures 0, 1 and 2."""
    return write_files(tmp_path / "photos", {f"{n}.jpg": picture(i) for i, n in enumerate("abc")})


@pytest.fixture
def table(photos):
    """Writes a file beside the photos."""
    return lambda content, name="captions.csv": write_files(photos, {name: content}) / name
