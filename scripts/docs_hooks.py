"""MkDocs hooks that add the reference of the commands, and the files that the manual links to."""

import re
from pathlib import Path

import typer

from airflow_labelshift.cli.app import app

ROOT = Path(__file__).parents[1]
COMMANDS = "<!-- commands -->"


def _row(option):
    name = option.opts[0] if option.param_type_name == "option" else ""
    usage = f"{name} {option.metavar or ''}".strip()
    has_default = option.default is not None and option.default is not False
    default = "required" if option.required else f"`{option.default}`" if has_default else ""
    return f"| `{usage}` | {option.help} | {default} |"


def _section(name, command):
    head = [f"## labelshift {name}", "", command.help, "", "| Option | Meaning | Default |", "|---|---|---|"]
    return "\n".join([*head, *map(_row, command.params)])


def with_commands(markdown):
    """Return the page with a section for each command in place of its marker."""
    if COMMANDS not in markdown:
        return markdown
    commands = typer.main.get_command(app).commands
    return markdown.replace(COMMANDS, "\n\n".join(_section(*each) for each in commands.items()))


def on_files(files, config):
    from mkdocs.structure.files import File  # The tests use this module without MkDocs.

    pages = {"changelog.md": (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")}
    for dag in sorted(ROOT.glob("dags/*.py")):
        pages[f"examples/{dag.stem}.md"] = f"# dags/{dag.name}\n\n```python\n{dag.read_text()}```\n"
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\]\(\.\./dags/(\w+)\.py\)", r"](examples/\1.md)", markdown)
    return with_commands(markdown.replace("](../CHANGELOG.md)", "](changelog.md)"))
