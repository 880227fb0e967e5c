"""The serving correction as one SQL expression, which gives each row's predicted class."""

import re
from collections.abc import Sequence

from airflow_labelshift.decision.cutoffs import SegmentCorrection, ServingCorrection
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.segment_keys import MISSING
from airflow_labelshift.stats.classes import Label, show

_FLAGS = {"1": "true", "0": "false"}


def as_sql(serving: ServingCorrection, columns: Sequence[str] | None = None) -> str:
    """Return standard SQL over the base's raw scores.

    `columns` hold those: the positive class's of two, or else each class's. By default they are the logged
    ones, or "score", or the classes' names.
    """
    needed = (serving.positive_class,) if len(serving.classes) == 2 else serving.classes
    if not columns and not serving.are_logged_raw:
        raise ConfigurationError(
            "The logged scores are those of whichever version serves, so this SQL would correct them twice. "
            f"Name the column with the raw scores of version {serving.base_version} in --scores."
        )
    names = columns or serving.score_columns or (["score"] if len(needed) == 1 else list(map(str, needed)))
    if len(names) != len(needed):
        raise ConfigurationError(
            f"--scores names {len(names)} column(s), but the expression needs one for each of {show(needed)}."
        )
    scores = list(map(_name, names))
    common = _decision(serving, SegmentCorrection(serving.weights, serving.threshold), scores)
    if not serving.segments or serving.segment is None:
        return common
    branches = (
        f"  WHEN {_is_in(serving.segment, key)}\n    THEN {_decision(serving, own, scores)}"
        for key, own in serving.segments.items()
    )
    return "\n".join(["CASE", *branches, f"  ELSE {common}", "END"])


def _decision(serving: ServingCorrection, numbers: SegmentCorrection, scores: Sequence[str]) -> str:
    """A row without a score gets NULL."""
    if numbers.threshold is not None:
        (other,) = (label for label in serving.classes if label != serving.positive_class)
        flagged, passed = _value(serving.positive_class), _value(other)
        test = f"{scores[0]} {serving.operator} {_number(numbers.threshold)}"
        return f"CASE ({test}) WHEN TRUE THEN {flagged} WHEN FALSE THEN {passed} END"
    products = [f"{_number(weight)} * {name}" for weight, name in zip(numbers.weights, scores, strict=True)]
    choices = (
        f"WHEN {each} THEN {_value(label)}" for each, label in zip(products, serving.classes, strict=True)
    )
    return f"CASE GREATEST({', '.join(products)}) {' '.join(choices)} END"


def _is_in(column: str, key: str) -> str:
    """Match every spelling that has this `segment_key`, whatever the column's type."""
    text = f"TRIM(CAST({_name(column)} AS VARCHAR))"
    if key == MISSING:
        return f"COALESCE({text}, '') IN ('', {_value(key)})"
    if re.fullmatch(r"-?\d+", key):
        spellings = ", ".join(map(_value, dict.fromkeys([key, _FLAGS.get(key, key)])))
        return f"REGEXP_REPLACE(LOWER({text}), '[.]0+$', '') IN ({spellings})"
    if re.fullmatch(r"\d{4}-\d\d-\d\d", key):
        return f"{text} IN ({_value(key)}, {_value(f'{key} 00:00:00')})"
    return f"{text} = {_value(key)}"


def _number(value: float) -> str:
    """With an exponent, so that no database reads it as a decimal and rounds it again."""
    return repr(value) if "e" in repr(value) else f"{value!r}e0"


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _value(label: Label | None) -> str:
    return "'" + label.replace("'", "''") + "'" if isinstance(label, str) else str(label).upper()
