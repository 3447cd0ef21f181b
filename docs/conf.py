"""Sphinx's settings. The navigation comes from the README, and the references from the package."""

import re
import sys
from pathlib import Path

import fastshard

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))

project, release = "fastshard", fastshard.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title = "furo", "fastshard"
html_show_copyright = False
default_role = "code"  # docstrings mark code as Markdown does
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_preserve_defaults = True
add_module_names = False


def navigation() -> str:
    """A bold row of the README's table begins a part, and each other row is a page."""
    table = (HERE.parent / "README.md").read_text().partition("## Documentation")[2]
    _, *parts = re.split(r"^\| \*\*(.+?)\*\*", table, flags=re.MULTILINE)
    trees = []
    for caption, rows in zip(parts[::2], parts[1::2]):
        pages = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\.md\)", rows, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in pages)
        trees.append(f"```{{toctree}}\n:hidden:\n:caption: {caption}\n{entries}```\n")
    return "\n".join(trees)


def complete(app, page: str, source: list[str]) -> None:
    from reference import api, command_options

    if generate := {"index": navigation, "api": api, "cli": command_options}.get(page):
        source[0] += "\n" + generate()


def plain_defaults(app, what, name, value, options, signature: str | None, result: str | None):
    return signature and re.sub(r"<function (\w+)[^>]*>", r"\1", signature), result


def setup(app) -> None:
    app.connect("autodoc-process-signature", plain_defaults)
    app.connect("source-read", complete)
