"""Build a corrected model from the base, and judge it against the one that serves."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from airflow_labelshift.correction import transforms
from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.comparison import BySegment, Comparison, compare
from airflow_labelshift.correction.holdout_checks import check_column_order, overlap_warning
from airflow_labelshift.data import Readable
from airflow_labelshift.errors import DataError, ModelError
from airflow_labelshift.models.scorer import Scorer, Training
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.arrays import Floats
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.predictions import Measurement, Predictions
from airflow_labelshift.stats.segments.rows import OwnWeights, weights_by_row
from airflow_labelshift.steps.scoring import Features, read_features, score_frame
from airflow_labelshift.steps.unadjusting import Weighting
from airflow_labelshift.tracking.corrections import correction_in

log = logging.getLogger(__name__)

_CHUNK_ROWS = 50_000
_TRIED_ROWS = 50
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
    weights: Floats,
    *,
    holdout: Holdout,
    rows: Readable,
    refit: Refit | None = None,
    extend: Callable[[Training], Training] | None = None,
    by_segment: OwnWeights | None = None,
) -> Build:
    """Save the base refitted with ``weights``, or else adjusted by them.

    ``rows`` are the holdout's, and ``extend`` may add to the training rows.
    """
    check_column_order(holdout)
    measurement, by_segment = holdout.measurement, by_segment or {}
    transform: transforms.Transform = transforms.ClassWeights.of(weights)
    if by_segment:
        each = {key: transforms.ClassWeights.of(own) for key, own in by_segment.items()}
        transform = transforms.BySegment(transform, each)
    found = _features(rows, base, measurement)
    if refit is None:
        return _adjust(base, directory, transform, holdout, None if found is None else found.frame)
    if found is None:
        raise DataError(_NEEDS_FEATURES.format(rows.description))
    if refit.train_fn is None:
        base.check_refittable(
            allow_version_mismatch=refit.allow_version_mismatch,
            with_weights=bool(np.ptp(weights) or by_segment),
        )
    own = [] if refit.sample_weight is None else [refit.sample_weight]
    frame, labels, segments = read_features(refit.train, base, measurement, extra=own)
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
    build = base.refit(
        directory,
        transform,
        measurement,
        training,
        held_out=held_out.iloc[::step],
        # With further rows, it is meant to differ from its base.
        held_out_labels=None if extend else found.labels[::step],
    )
    overlap = overlap_warning(training.features, held_out)
    return replace(build, warnings=(*build.warnings, overlap)) if overlap else build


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


def _adjust(
    base: Scorer,
    directory: Path,
    transform: transforms.Transform,
    holdout: Holdout,
    frame: pd.DataFrame | None,
) -> Build:
    if frame is not None:
        return base.adjust(directory, transform, holdout.measurement, frame.iloc[:: _step(frame)])
    build = base.adjust(directory, transform, holdout.measurement, None)
    unchecked = (
        "The model does not name its classes, and without features its columns cannot be checked against the "
        f"labels. They are taken in the order {show(holdout.classes)}."
    )
    return build if base.classes else replace(build, warnings=(*build.warnings, unchecked))


def _by_weights(model: Scorer, holdout: Holdout, rows: Readable, *, exactly: bool) -> Predictions:
    """A version's predictions on the holdout, from the base's and the weights in its own files."""
    if (own := correction_in(model.directory)) is None:
        return holdout.predictions
    if holdout.predictions.scores is None or (exactly and own.method != "adjust"):
        raise DataError(_NEEDS_FEATURES.format(rows.description))
    return Weighting("that is judged", own.classes, own.weights, own.cut, own.anchor.own_weights).applied(
        holdout.predictions, holdout.measurement
    )


def judge_candidate(
    candidate: Scorer,
    serving: Scorer,
    *,
    holdout: Holdout,
    rows: Readable,
    policy: Policy,
    prevalence: Floats,
    covariance: Floats | None = None,
    weights: Floats | None = None,
    ideal: Floats | None = None,
    by_segment: BySegment | None = None,
) -> Comparison:
    """Compare two models on the holdout's ``rows``, reweighted to ``prevalence``.

    With ``ideal``, ``serving`` is the base and is judged with its odds multiplied by those weights.
    """
    check_column_order(holdout)
    # One read serves both models: a query may return its rows in another order each time.
    extra = [name for name in candidate.columns or () if name not in candidate.optional_columns]
    extra = [name for name in extra if serving.columns is not None and name not in serving.columns]
    if (found := _features(rows, serving, holdout.measurement, extra)) is None:
        labels = holdout.labels
        before = _by_weights(serving, holdout, rows, exactly=False)
        after = _by_weights(candidate, holdout, rows, exactly=True)
    else:
        frame, labels, segments = found
        counts = np.bincount(labels, minlength=len(holdout.classes))
        if (counts != holdout.class_rows).any():
            raise DataError(
                f"The holdout had {holdout.class_rows.tolist()} rows per class when it was measured, and has "
                f"{counts.tolist()} now. Clear the whole gate, so that it measures the new holdout."
            )
        before, after = (score_frame(model, frame, holdout.measurement) for model in (serving, candidate))
        before = replace(before, segments=segments)
    if ideal is not None:
        own = (by_segment and by_segment.weights) or {}
        before = holdout.adjusted(before, weights_by_row(before.segments, ideal, own))
    return compare(
        holdout,
        labels,
        before,
        after,
        policy=policy,
        prevalence=prevalence,
        covariance=covariance,
        weights=weights,
        by_segment=by_segment,
    )
