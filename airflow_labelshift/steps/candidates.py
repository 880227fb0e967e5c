"""Build a corrected model from the base, and score models on the holdout."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.holdout_checks import (
    check_column_order,
    check_unseen,
    hash_features,
)
from airflow_labelshift.correction.transforms import Transform, identity
from airflow_labelshift.data import Readable
from airflow_labelshift.data.batch_rows import LabelledFrame, join_frames
from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.models.scorer import Scorer, Training, are_codes
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.predictions import Measurement, Predictions
from airflow_labelshift.steps.predictors import Adjusted
from airflow_labelshift.steps.scoring import Features, read_features, score_frame
from airflow_labelshift.tracking.corrections import correction_in

log = logging.getLogger(__name__)

_CHUNK_ROWS = 50_000
_TRIED_ROWS, _COMPARED_ROWS = 50, 500
_NEEDS_FEATURES = (
    "{} has logged scores without the model's features, and on those only an adjusted model can be "
    "judged. Add the features to the holdout, or use correction='adjust'."
)


@dataclass(frozen=True, kw_only=True)
class Refit:
    """The user's training data, and how to fit on it."""

    train: Readable
    sample_weight: str | None = None
    train_fn: Callable[[Any, Any, Any], Any] | None = None
    allow_version_mismatch: bool = False


def build_candidate(
    base: Scorer,
    directory: Path,
    transform: Transform,
    *,
    holdout: Holdout,
    rows: Readable,
    refit: Refit | None = None,
    extend: Callable[[Training], Training] | None = None,
    states_order: bool = False,
) -> Build:
    """Save the base refitted for `transform`, or adjusted by it if there is no `refit` or none can make it.

    `rows` are the holdout's, and `extend` may add to the training rows. `states_order` is whether the user
    said which class each of the model's scores is for.
    """
    check_column_order(holdout)
    measurement = holdout.measurement
    found = _features(rows, base, measurement)
    if refit is None or transform.training_weights(holdout.labels[:1]) is None:
        if found is not None:
            return base.adjust(directory, transform, measurement, found.frame.iloc[:: _step(found.frame)])
        is_known = states_order or are_codes(holdout.classes)
        return base.adjust(directory, transform, measurement, None, is_order_known=is_known)
    if found is None:
        raise DataError(_NEEDS_FEATURES.format(rows.description))
    if refit.train_fn is None:
        base.check_refittable(
            allow_version_mismatch=refit.allow_version_mismatch,
            with_weights=not transform.is_identity,
        )
    own = [] if refit.sample_weight is None else [refit.sample_weight]
    frame, labels, segments, _ = read_features(refit.train, base, measurement, extra=own, needs_costs=False)
    not_features = [name for name in own if name not in (base.columns or ())]
    training = Training(
        features=frame.drop(columns=not_features),
        labels=labels,
        segments=segments,
        own_weights=frame[own[0]] if own else None,
        train_fn=refit.train_fn,
        allow_version_mismatch=refit.allow_version_mismatch,
    )
    held_out, step = found.frame.drop(columns=not_features, errors="ignore"), _step(found.frame)
    training = extend(training) if extend else training
    columns = [name for name in held_out if name in training.features]
    check_unseen(
        hash_features(held_out, found.labels, columns),
        hash_features(training.features, training.labels, columns),
        refit.train.description + " and the late labels" * bool(extend),
    )
    return base.refit(
        directory,
        transform,
        measurement,
        training,
        held_out=held_out.iloc[::step],
        # With further rows, it is meant to differ from its base.
        held_out_labels=None if extend else found.labels[::step],
    )


def refit_with_labels(
    base: Scorer,
    folder: Path,
    frames: Sequence[LabelledFrame],
    source: Floats,
    *,
    holdout: Holdout,
    rows: Readable,
    refit: Refit,
) -> Build:
    """Save the base refitted on its training rows and `frames`. `source` is the mix it first served."""

    def extend(training: Training) -> Training:
        own = (
            np.ones(len(training.labels))
            if training.own_weights is None
            else np.asarray(training.own_weights, float)
        )
        # Rows of `train` may have been sampled or weighted by class, and the new ones must be too.
        sampling = np.bincount(training.labels, own, len(source)) / len(own) / source
        weights = [frame.weights / frame.weights.mean() * sampling[frame.labels] for frame in frames]
        later = (base.in_zones(frame.features.reindex(columns=training.features.columns)) for frame in frames)
        return replace(
            training,
            features=join_frames([training.features, *later]),
            labels=np.concatenate([training.labels, *(frame.labels for frame in frames)]),
            own_weights=np.concatenate([own, *weights]),
        )

    return build_candidate(
        base, folder, identity(len(source)), holdout=holdout, rows=rows, refit=refit, extend=extend
    )


def check_not_a_copy(base: Scorer, correction: Scorer, holdout: Holdout, rows: Readable, uri: str) -> None:
    """Refuse a base that gives the probabilities of the `correction` at `uri`, though it has no mark."""
    if (found := _features(rows, base, holdout.measurement)) is None:
        return
    sample = found.frame.head(_COMPARED_ROWS)
    try:
        own, other = (
            score_frame(each, sample.copy(), holdout.measurement).scores for each in (base, correction)
        )
    except (DataError, ModelError):  # It takes other inputs.
        return
    # Different models can agree in probabilities of just 0 and 1.
    if (
        own is not None
        and other is not None
        and own.max(axis=1).min() < 0.99
        and np.allclose(own, other, atol=1e-5)
    ):
        raise ModelError(
            f"This model gives the same probabilities as {uri}, which a gate corrected. A second correction "
            "would come on top of the first. Save or convert the uncorrected model in the same way, and "
            "point the watched alias at that."
        )


def _features(
    rows: Readable, model: Scorer, measurement: Measurement, extra: Sequence[str] = ()
) -> Features | None:
    """The holdout's features and labels. None if it is a log that does not have the model's inputs."""
    if rows.logged is None:
        return read_features(rows, model, measurement, extra=extra)
    try:
        found = read_features(rows, model, measurement, extra=extra)
        model.predict(found.frame.head(_TRIED_ROWS), scored=measurement.scored)
    except (DataError, ModelError) as error:
        log.info("The holdout's logged scores stand in for its features. %s", error)
        return None
    return found


def _step(frame: pd.DataFrame) -> int:
    return -(-len(frame) // _CHUNK_ROWS)


def predict_holdout(
    base: Scorer, serving: Scorer, candidate: Scorer, holdout: Holdout, rows: Readable
) -> tuple[Labels, Predictions, Predictions]:
    """Return the holdout's `rows` with the predictions of the base, the serving model and the candidate."""
    check_column_order(holdout)
    # One read serves all the models: a query may return its rows in another order each time.
    extra = [name for name in candidate.columns or () if name not in candidate.optional_columns]
    extra = [name for name in extra if serving.columns is not None and name not in serving.columns]
    if (found := _features(rows, serving, holdout.measurement, extra)) is None:
        before, after = (
            _as_logged(each, holdout, rows, exactly=each is candidate) for each in (serving, candidate)
        )
        return Labels(holdout.labels, holdout.predictions, np.ones(holdout.rows), holdout.rows), before, after
    frame, labels = found.frame, found.labels
    counts = np.bincount(labels, minlength=len(holdout.classes))
    if (counts != holdout.class_rows).any():
        raise DataError(
            f"The holdout had {holdout.class_rows.tolist()} rows per class when it was measured, and has "
            f"{counts.tolist()} now. Clear the whole gate, so that it measures the new holdout."
        )
    scored = {
        each: found.with_rows(score_frame(each, frame, holdout.measurement), holdout.measurement)
        for each in {base, serving, candidate}
    }
    return (
        Labels(labels, scored[base], np.ones(holdout.rows), holdout.rows),
        scored[serving],
        scored[candidate],
    )


def _as_logged(model: Scorer, holdout: Holdout, rows: Readable, *, exactly: bool) -> Predictions:
    """Return a version's predictions on the holdout, from the base's and the transform in its own files."""
    if (own := correction_in(model.directory)) is None:
        return holdout.predictions
    if holdout.predictions.scores is None or (exactly and own.method != "adjust"):
        raise DataError(_NEEDS_FEATURES.format(rows.description))
    return Adjusted("that is judged", own.classes, own.transform, own.cut).applied(
        holdout.predictions, holdout.measurement
    )
