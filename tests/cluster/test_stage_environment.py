import sys

import pytest

from tests.support.command import Started

VARIABLES = {
    "AZURE_STORAGE_CONNECTION_STRING": "azure",
    "GOOGLE_APPLICATION_CREDENTIALS": "google",
    "STORAGE_EMULATOR_HOST": "emulator",
    "DATABRICKS_TOKEN": "databricks",
    "FSSPEC_SFTP_PASSWORD": "sftp",
}
DRIVER = f"""
import os, fsspec
from pipeline.runtime import process
from pipeline.cluster.compute import RayCompute

def stage(compute):
    return [*map(os.environ.get, {list(VARIABLES)}), fsspec.config.conf["sftp"]["password"]]

with process.exclusive_job():
    print("Seen:", *RayCompute().submit(stage).result())
"""


@pytest.mark.cluster
def test_a_stage_gets_the_drivers_variables_for_every_cloud(two_nodes):
    finished = Started(
        [sys.executable, "-c", DRIVER], VARIABLES | {"RAY_ADDRESS": two_nodes[0]}
    ).finish()
    assert "Seen: azure google emulator databricks sftp sftp" in finished.out, finished.err
