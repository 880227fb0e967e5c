"""Build a corrected model from the base, and judge it against the one that serves."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from airflow_labelshift.correction.column_order import check_column_order
from airflow_labelshift.correction.comparison import Comparison, Scored, compare
from airflow_labelshift.correction.overlap import overlap_warning
from airflow_labelshift.correction.rows import class_weights, effective_size, weighted_rows
from airflow_labelshift.correction.weighted import refit
from airflow_labelshift.data import Readable
from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.classes import encode_labels
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import concatenate
from airflow_labelshift.steps.scoring import read_training
from airflow_labelshift.tracking.models import LoadedModel, load_model
from airflow_labelshift.tracking.models.adjusting import save_adjusted
from airflow_labelshift.tracking.models.drop_in import check_drop_in
from airflow_labelshift.tracking.models.local_code import embedding_local_code
from airflow_labelshift.tracking.models.saving import save_like
from airflow_labelshift.tracking.models.versions import (
    Mismatch,
    find_mismatches,
    repin,
    require_new_libraries,
)

TrainFunction = Callable[[Any, Any, Any], Any]

_CHUNK_ROWS = 50_000
_REQUEST_ROWS = 50
_FEW_EFFECTIVE_ROWS = 0.1


@dataclass(frozen=True)
class Built:
    """How a candidate was made (strict JSON), and what its user should know."""

    details: dict[str, Any]
    warnings: tuple[str, ...] = ()


def refit_candidate(
    base: LoadedModel,
    directory: Path,
    *,
    train: Readable,
    holdout_source: Readable,
    holdout: Holdout,
    label: str,
    weights: Mapping[Any, float],
    sample_weight: str | None = None,
    train_fn: TrainFunction | None = None,
    allow_version_mismatch: bool = False,
    entity: str | None = None,
) -> Built:
    """Refit the base with importance weights, and save the result in ``directory`` as its drop-in."""
    check_column_order(holdout)
    if train_fn is None:
        _check_refittable(base, allow_version_mismatch)
    extra = () if sample_weight is None else (sample_weight,)
    frame, index = read_training(train, base, label=label, holdout=holdout, extra=extra)
    own = None if sample_weight is None else frame[sample_weight]
    frame = _without(frame, base, sample_weight, entity)
    y, by_label = _as_the_model_spells(base, holdout, index, weights)
    rows = weighted_rows(base.features(frame) if train_fn is None else frame, y, by_label, own)
    held_out, _ = read_training(holdout_source, base, label=label, holdout=holdout)
    held_out = _without(held_out, base, sample_weight, entity)
    sample = held_out.head(_REQUEST_ROWS)

    if train_fn is None:
        result = refit(base.raw, rows)
        model, method, warnings = result.model, result.method, list(result.warnings)
    else:
        model = train_fn(frame, pd.Series(y, index=frame.index, name=label), rows.weights)
        method, warnings = "train_fn", []
        if hasattr(model, "predict_proba") and not hasattr(model, "classes_"):
            # Without this, only its labels could be read.
            with suppress(AttributeError):
                model.classes_ = np.unique(y)
    mismatches = _allowed_mismatches(base, model, allow_version_mismatch)
    base.predict(sample, scored=holdout.predictions.scores is not None)  # Shows what kind of output to keep.
    with embedding_local_code(base) if train_fn else nullcontext():
        save_like(base, model, directory)
    repin(directory, mismatches)
    if added := require_new_libraries(directory, base.raw, model):
        warnings.append(f"Unlike its parent, the new version requires {', '.join(added)}.")
    check_drop_in(base, load_model(directory), sample)

    warnings += [
        f"Refitted although {mismatch}; the new version requires the latter." for mismatch in mismatches
    ]
    warnings += filter(None, [overlap_warning(frame, held_out)])
    if effective_size(rows.importance) < _FEW_EFFECTIVE_ROWS * len(y):
        warnings.append(
            f"The weights leave the {len(y):,} training rows worth {effective_size(rows.weights):,.0f}. "
            "correction='adjust' loses none."
        )
    details = {
        "method": method,
        "weights": class_weights(weights, holdout.classes).tolist(),
        "training_rows": len(y),
        "effective_sample_size": effective_size(rows.weights),
    }
    return Built(details, tuple(warnings))


def adjust_candidate(
    base: LoadedModel,
    directory: Path,
    *,
    holdout_source: Readable,
    holdout: Holdout,
    label: str,
    weights: Mapping[Any, float],
    entity: str | None = None,
) -> Built:
    """Save the base, with its probabilities reweighted, in ``directory`` as its drop-in."""
    check_column_order(holdout)
    ordered = class_weights(weights, holdout.classes)
    frame, _ = read_training(holdout_source, base, label=label, holdout=holdout)
    sample = _without(frame, base, entity).iloc[:: -(-len(frame) // _CHUNK_ROWS)]
    form = save_adjusted(
        base,
        directory,
        sample=sample,
        classes=holdout.classes,
        positive_class=holdout.positive_class,
        weights=ordered,
        scored=holdout.predictions.scores is not None,
    )
    adjusted = load_model(directory)
    check_drop_in(base, adjusted, sample.head(_REQUEST_ROWS))
    lost = sorted(set(base.pyfunc.metadata.flavors) - set(adjusted.pyfunc.metadata.flavors))
    warnings = [
        f"The adjusted model loads with mlflow.pyfunc, but not as the flavour {name}." for name in lost
    ]
    return Built({"method": "adjust", "form": form, "weights": ordered.tolist()}, tuple(warnings))


def judge_candidate(
    *,
    candidate: LoadedModel,
    serving: LoadedModel,
    holdout_source: Readable,
    holdout: Holdout,
    label: str,
    prevalence: Any,
    covariance: Any,
    policy: Policy,
    weights: Mapping[Any, float],
    check_odds: bool,
    entity: str | None = None,
) -> Comparison:
    """Compare two models on the holdout reweighted to ``prevalence``. ``holdout`` is the base's."""
    check_column_order(holdout)
    # One read serves both models: a query may return its rows in another order each time.
    extra = [name for name in candidate.columns or () if name not in candidate.optional_columns]
    extra = [name for name in extra if serving.columns is not None and name not in serving.columns]
    frame, labels = read_training(holdout_source, serving, label=label, holdout=holdout, extra=tuple(extra))
    counts = np.bincount(labels, minlength=len(holdout.classes))
    if (counts != holdout.class_rows).any():
        raise DataError(
            f"The holdout had {holdout.class_rows.tolist()} rows per class when it was measured, and has "
            f"{counts.tolist()} now. Clear the whole gate, so that it measures the new holdout."
        )
    return compare(
        base=Scored(holdout.predictions, holdout.labels),
        serving=_score(serving, _without(frame, serving, entity), labels, holdout),
        candidate=_score(candidate, _without(frame, candidate, entity), labels, holdout),
        source_prevalence=holdout.source_prevalence,
        prevalence=np.asarray(prevalence, dtype=np.float64),
        covariance=None if covariance is None else np.asarray(covariance, dtype=np.float64),
        policy=policy,
        weights=class_weights(weights, holdout.classes) if check_odds else None,
        threshold=holdout.threshold,
        positive=holdout.positive,
        design_effect=float((holdout.class_rows / holdout.effective_class_rows).max()),
    )


def _without(frame: pd.DataFrame, model: LoadedModel, *names: str | None) -> pd.DataFrame:
    """Drop columns that are there for another purpose, unless the model names them as features."""
    return frame.drop(columns=[name for name in names if name in frame and name not in (model.columns or ())])


def _score(model: LoadedModel, frame: pd.DataFrame, labels: NDArray[np.intp], holdout: Holdout) -> Scored:
    parts = (
        model.predictions(
            frame.iloc[start : start + _CHUNK_ROWS],
            holdout.classes,
            threshold=holdout.threshold,
            positive_class=holdout.positive_class,
            scored=holdout.predictions.scores is not None,
        )
        for start in range(0, len(frame), _CHUNK_ROWS)
    )
    return Scored(concatenate(parts), labels)


def _check_refittable(base: LoadedModel, allow_version_mismatch: bool) -> None:
    if base.raw is None:
        raise ModelError(
            f"This {base.pyfunc.loader_module} model holds no scikit-learn, LightGBM, XGBoost or CatBoost "
            "classifier, so it cannot be refitted. Pass train_fn, or use correction='adjust'."
        )
    _allowed_mismatches(base, base.raw, allow_version_mismatch)


def _allowed_mismatches(base: LoadedModel, model: Any, allowed: bool) -> list[Mismatch]:
    mismatches = find_mismatches(base.directory, model)
    if mismatches and not allowed:
        raise ModelError(
            f"Refusing to refit: {'; '.join(map(str, mismatches))}. The result might not load where its "
            "parent serves. Install the model's version on the worker, use correction='adjust', or pass "
            "allow_version_mismatch=True."
        )
    return mismatches


def _as_the_model_spells(
    base: LoadedModel, holdout: Holdout, index: NDArray[np.intp], weights: Mapping[Any, float]
) -> tuple[NDArray[Any], dict[Any, float]]:
    """The training labels and the weights' keys as the base predicts them: 1, and not 1.0 or "1"."""
    counts = np.bincount(index, minlength=len(holdout.classes))
    if absent := [name for name, count in zip(holdout.classes, counts, strict=True) if not count]:
        raise DataError(f"The training data has no rows of {absent}. A refit must keep every class.")
    spelled = np.asarray(holdout.classes)
    if base.classes:
        positions = encode_labels(base.classes, holdout.classes, what="The model's classes")
        spelled = np.asarray(base.raw.classes_)[np.argsort(positions)]
    return spelled[index], dict(zip(spelled.tolist(), class_weights(weights, holdout.classes), strict=True))
