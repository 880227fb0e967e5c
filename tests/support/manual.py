"""The manual's pages, with the text that its build takes from the code. MkDocs itself is not needed."""

import inspect
import re
from enum import Enum
from pathlib import Path
from pkgutil import resolve_name

from scripts.docs_hooks import with_commands

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {page.name: page for page in (*MANUAL, ROOT / "CHANGELOG.md")}


def in_reference(page):
    """Yield each object that the page has mkdocstrings show, and its options as text."""
    for name, options in re.findall(r"(?m)^::: (\S+)\n((?: .*\n)*)", page.read_text()):
        yield resolve_name(name), options


def as_built(page):
    parts = [with_commands(page.read_text())]
    for value, options in in_reference(page):
        parts.append(inspect.getdoc(value) or "")
        for listed in re.findall(r"members: \[(.*)\]", options):
            parts += [f"{name} {inspect.getdoc(getattr(value, name))}" for name in listed.split(", ")]
        if "members: null" in options and inspect.isclass(value):
            is_enum = issubclass(value, Enum)
            parts += [f"{each.name} {each}" for each in value] if is_enum else inspect.get_annotations(value)
    return "\n".join(parts)
