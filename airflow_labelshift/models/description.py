"""A model's MLmodel file, edited as text.

MLflow would write it back in the form of its own version, which the model's older MLflow may not read.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

DESCRIPTION = "MLmodel"


def read_description(directory: Path) -> dict[str, Any]:
    return dict(yaml.safe_load((directory / DESCRIPTION).read_text(encoding="utf-8")))


def write_description(directory: Path, fields: dict[str, Any]) -> None:
    text = yaml.safe_dump(fields, default_flow_style=False)
    for path in (directory / DESCRIPTION, directory / "metadata" / DESCRIPTION):
        if path.parent == directory or path.exists():
            path.write_text(text, encoding="utf-8")
