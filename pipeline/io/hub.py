"""Downloads files from huggingface.co."""

import re
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.io.storage import Location

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def download_from_hub(repository: str, name: str, remedy: str) -> Location:
    """Returns a file of a huggingface.co repository, from this machine's cache if it is there.

    `remedy` ends the message of a failure.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:  # a cached copy first, so that a cluster without internet access does not wait
        cached = try_to_load_from_cache(repository, name)
        return Location.parse(
            cached if isinstance(cached, str) else hf_hub_download(repository, name)
        )
    except Exception as error:  # the hub's client, its HTTP library and the system each have types
        raise UsageError(
            f"Cannot download {name} of {repository} from huggingface.co "
            f"({type(error).__name__}). {remedy}"
        ) from error


def download_folder_from_hub(
    repository: str, names: Sequence[str], optional: Sequence[str], remedy: str
) -> Path:
    """Returns the folder with these files of a repository, and those of `optional` that it has."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    files = [download_from_hub(repository, name, remedy) for name in names]
    # The cache also remembers that a file does not exist.
    for name in (each for each in optional if try_to_load_from_cache(repository, each) is None):
        try:
            download_from_hub(repository, name, remedy)
        except UsageError as error:
            if not isinstance(error.__cause__, RemoteEntryNotFoundError):
                raise
    return Path(files[0].path).parent
