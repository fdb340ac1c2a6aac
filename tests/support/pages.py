"""The examples in docs/."""

from tests.support.command import REPOSITORY


def first_block(page, language):
    return (REPOSITORY / "docs" / page).read_text().split(f"```{language}\n")[1].split("```")[0]
