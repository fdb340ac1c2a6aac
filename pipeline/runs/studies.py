"""`studies/NAME/study.json`: the stages of a study's latest start, and how each has fared."""

from dataclasses import dataclass
from typing import Any

from pipeline.plain_names import is_plain_name, require_plain_name
from pipeline.storage import Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StudyFolder:
    storage: Location
    name: str

    def __post_init__(self) -> None:
        require_plain_name(self.name, "a study's name")

    @property
    def location(self) -> Location:
        return self.storage / "studies" / self.name

    def stages(self) -> list[dict[str, Any]]:
        file = self.location / "study.json"
        return file.read_versioned(FORMAT_VERSION)["stages"] if file.is_file() else []

    def write_stages(self, stages: list[dict[str, Any]]) -> None:
        content = {"format_version": FORMAT_VERSION, "stages": stages}
        (self.location / "study.json").write_json(content)


def all_studies(storage: Location) -> list[StudyFolder]:
    return [StudyFolder(storage, n) for n in (storage / "studies").names() if is_plain_name(n)]
