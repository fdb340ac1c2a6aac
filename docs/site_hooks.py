"""MkDocs hooks that make the README the site's home page, and add the files that it links to."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

REPOSITORY = Path(__file__).parent.parent
SITE_NAMES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "LICENSE": "LICENSE.txt",
    "examples/quickstart.ipynb": "quickstart.ipynb",
}
"""The site's name for each file outside docs/."""


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the files from outside docs/."""
    for path, name in SITE_NAMES.items():
        files.append(File.generated(config, name, abs_src_path=str(REPOSITORY / path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Returns the page with its links changed from the repository's paths to the site's."""
    to_root = "" if page.is_homepage else "../"
    for path, name in SITE_NAMES.items():
        markdown = markdown.replace(f"]({to_root}{path}", f"]({name}")
    return markdown.replace("](docs/", "](")
