"""A mark inside each corrected model, by which it is known after it is saved again or wrapped.

The file that records a correction is lost then, and correcting the model again would double its correction.
"""

from __future__ import annotations

import mmap
import pickle
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from airflow_labelshift.correction.structure import booster_in, is_a, layers, library_of, parts_of

# Every release's wrapper has a module name that starts with this, so its pickles hold the mark too.
MARK = "labelshift_adjusted"


def mark(model: Any) -> None:
    """Put the mark where the model's own format keeps it. It counts until the model is fitted again."""
    *_, last = layers(model)
    booster = booster_in(last)
    if library_of(booster) == "lightgbm":  # Its file has no place for notes, but keeps this unused setting.
        text = booster.model_to_string(num_iteration=-1)
        booster.model_from_string(text.replace("\n[data: ]\n", f"\n[data: {MARK}]\n"))
    elif library_of(booster) == "xgboost":
        booster.set_attr(**{MARK: "yes"})
    elif library_of(booster) == "catboost":
        booster.get_metadata()[MARK] = _fit_id(booster)
    else:
        with suppress(TypeError):  # A train_fn may return a path.
            vars(last)[MARK] = _fit_id(last)


def holds_correction(pyfunc: Any, directory: Path) -> bool:
    """Whether a corrected model is anywhere in this loaded model or in its files."""
    if found := [each for each in map(_mark_counts, parts_of(pyfunc)) if each is not None]:
        return any(found)
    # A wrapper's code that was passed on to a new model is no sign of a correction.
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix not in (".py", ".pyc"))
    return any(path.match("labelshift/correction.json") or _has_mark(path) for path in files)


def _mark_counts(part: Any) -> bool | None:
    """None for an object without a mark, and False for one that was fitted again since."""
    if is_a(part, "PriorAdjustedClassifier") or (
        is_a(part, "Booster") and MARK.encode() in pickle.dumps(part)
    ):
        return True
    notes = dict(part.get_metadata()) if is_a(part, "CatBoost") and part.is_fitted() else vars(part)
    return notes[MARK] in ("yes", _fit_id(part)) if MARK in notes else None


def _fit_id(model: Any) -> str:
    """Text that another fit of an estimator changes, and that saving and loading it does not."""
    if is_a(model, "CatBoost"):
        return str(model.get_metadata()["model_guid"])
    sums = set()
    for part in parts_of(model) if hasattr(model, "get_params") else ():
        for field in vars(part).values():
            for each in (
                field if isinstance(field, list) else [field.threshold if is_a(field, "Tree") else field]
            ):
                if isinstance(each, np.ndarray) and each.dtype.kind == "f":
                    sums.add(zlib.crc32(each.tobytes()))
    return str(sum(sums))


def _has_mark(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(MARK.encode()) >= 0
