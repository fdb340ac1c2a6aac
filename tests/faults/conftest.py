import pytest

from pipeline.io.storage import Location
from pipeline.runs.run import Run
from tests.support.tiny import train_tiny


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """Of an undisturbed `train_tiny`."""
    return train_tiny(Run(Location.parse(tmp_path_factory.mktemp("tiny")), "whole"))[1]
