"""Finding the folder that an annotation file's image names start from."""

from collections.abc import Sequence

from pipeline.data.sources.names import find_file
from pipeline.errors import UsageError
from pipeline.storage import Location, explained_access


def image_folder(names: Sequence[str], places: Sequence[Location]) -> Location | None:
    """The first of the places that holds one of the images."""
    spread = names[:: max(1, len(names) // 10)]
    for place in places:
        with explained_access(place, "read"):
            if place.is_folder() and any(find_file(place, name) for name in spread):
                return place
    return None


def no_images(file: Location, example: str, place: Location) -> UsageError:
    return UsageError(
        f'{file}: no image "{example}" under {place} or beside the file. '
        "Pass the image folder with --images."
    )
