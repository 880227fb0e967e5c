"""What a model's folder records of itself, and its library versions against those of this process."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import yaml

from airflow_labelshift.correction.structure import is_network, library_of, parts_of

HERE = "this worker"
ADVICE = (
    "Pass environment='model' to run the model with its own requirements, or the path of a Python that has "
    "them."
)
# Module: (the flavour that records its version, under which key, its name in requirements).
_LIBRARIES = {
    "sklearn": ("sklearn", "sklearn_version", "scikit-learn"),
    "lightgbm": ("lightgbm", "lgb_version", "lightgbm"),
    "xgboost": ("xgboost", "xgb_version", "xgboost"),
    "catboost": ("catboost", "catboost_version", "catboost"),
    "imblearn": ("", "", "imbalanced-learn"),
    "torch": ("pytorch", "pytorch_version", "torch"),
    "keras": ("keras", "keras_version", "keras"),
    "transformers": ("transformers", "transformers_version", "transformers"),
}
_REQUIREMENT_FILES = ("requirements.txt", "conda.yaml", "constraints.txt")
_DESCRIPTION = "MLmodel"


@dataclass(frozen=True)
class Mismatch:
    library: str
    saved: str
    installed: str

    def __str__(self) -> str:
        name = "scikit-learn" if self.library == "sklearn" else self.library
        return f"the model was saved with {name} {self.saved}, but {HERE} has {self.installed}"


def find_mismatches(directory: Path, model: Any) -> list[Mismatch]:
    """The libraries that ``model`` is made of whose minor version is not the one recorded in the folder."""
    libraries = sorted(_libraries_in(model) & _LIBRARIES.keys())
    return _mismatches(directory, {library: str(sys.modules[library].__version__) for library in libraries})


def version_advice(directory: Path, *, is_missing: bool = False) -> str:
    """What to add to the message of a model that failed, if this environment may be the cause."""
    if not (directory / _DESCRIPTION).is_file():
        return ""
    found = [
        str(each) for each in _mismatches(directory, {library: _installed(library) for library in _LIBRARIES})
    ]
    saved = str(read_description(directory)["flavors"].get("python_function", {}).get("python_version", ""))
    if saved and _minor(saved) != _minor(platform.python_version()):
        found.append(str(Mismatch("Python", saved, platform.python_version())))
    if not found and not is_missing:
        return ""
    cause = "; ".join(found) or f"{HERE} lacks a library that it needs"
    return f" Note that {cause}. {ADVICE}"


def _mismatches(directory: Path, installed: dict[str, str]) -> list[Mismatch]:
    flavors = read_description(directory)["flavors"]
    requirements = directory / "requirements.txt"
    pins = requirements.read_text(encoding="utf-8") if requirements.exists() else ""
    mismatches = []
    for library, version in installed.items():
        flavor, key, _ = _LIBRARIES[library]
        pinned = _pin(library).search(pins)
        saved = str(flavors.get(flavor, {}).get(key) or (pinned[2] if pinned else ""))
        if saved and _minor(saved) != _minor(version):
            mismatches.append(Mismatch(library, saved, version))
    return mismatches


def _minor(version: str) -> list[str]:
    return version.split(".")[:2]


def _installed(library: str) -> str:
    """Without importing it, which may be just what fails."""
    for name in (_LIBRARIES[library][2], f"{_LIBRARIES[library][2]}-cpu"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return "none"


def repin(directory: Path, mismatches: Iterable[Mismatch]) -> None:
    """Make a model folder ask for the versions that really wrote it."""
    description = read_description(directory)
    for mismatch in mismatches:
        flavor, key, _ = _LIBRARIES[mismatch.library]
        if flavor in description["flavors"]:
            description["flavors"][flavor][key] = mismatch.installed
        for path in filter(Path.exists, (directory / name for name in _REQUIREMENT_FILES)):
            text = path.read_text(encoding="utf-8")
            public = mismatch.installed.partition("+")[0]
            path.write_text(_pin(mismatch.library).sub(rf"\g<1>{public}", text), encoding="utf-8")
    write_description(directory, description)


def require_new_libraries(directory: Path, parent: Any, model: Any) -> list[str]:
    """Add to a folder's requirements the libraries that ``model`` needs and its parent did not."""
    listed = (directory / "requirements.txt").read_text(encoding="utf-8")
    added = [
        f"{_LIBRARIES[library][2]}=={sys.modules[library].__version__.partition('+')[0]}"
        for library in sorted((_libraries_in(model) - _libraries_in(parent)) & _LIBRARIES.keys())
        if not re.search(rf"^{_spellings(library)}\b", listed, re.MULTILINE | re.IGNORECASE)
    ]
    if added:
        import_module("mlflow.models").update_model_requirements(str(directory), "add", added)
    return added


def _spellings(library: str) -> str:
    return _LIBRARIES[library][2].replace("-", "[-_]") + "(?:-cpu)?"


def _pin(library: str) -> re.Pattern[str]:
    return re.compile(rf"^([ -]*{_spellings(library)}(?:\[.*\])? *== *)([\w.+]+)", re.MULTILINE | re.I)


def _libraries_in(model: Any) -> set[str]:
    """The packages behind a model and all that it holds."""
    return {"torch" if is_network(part) else library_of(part) for part in parts_of(model)}


def read_description(directory: Path) -> dict[str, Any]:
    """The MLmodel file. MLflow's own class would write it back in a form that an older MLflow may refuse."""
    return dict(yaml.safe_load((directory / _DESCRIPTION).read_text(encoding="utf-8")))


def write_description(directory: Path, fields: dict[str, Any]) -> None:
    text = yaml.safe_dump(fields, default_flow_style=False)
    for path in (directory / _DESCRIPTION, directory / "metadata" / _DESCRIPTION):
        if path.parent == directory or path.exists():
            path.write_text(text, encoding="utf-8")
