"""Whether the correction that a gate is set up for can be made at all."""

import logging

from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.errors import LabelShiftError, ModelError
from airflow_labelshift.models.scorer import ONLY_LABELS, Scorer
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)


def check_at_the_start(run: BatchRun, base: Scorer, holdout: Holdout) -> None:
    """In the worker's own environment it only warns, so that a gate is free just to watch."""
    try:
        _check(run, base, holdout)
    except ModelError as error:
        if run.environment is not None:
            raise
        log.warning("This gate will fail when a batch calls for a correction. %s", error)


def check_before_promising(session: Session, run: BatchRun, candidate: Candidate, holdout: Holdout) -> None:
    """Refuse a new model that cannot be built, before any verdict is recorded."""
    is_new = candidate.renewal or candidate.reference
    if not is_new or run.correction is None or (run.correction == "adjust" and holdout.measurement.scored):
        return
    with loaded(session, run.base_uri, run.environment) as base:
        try:
            _check(run, base, holdout, with_weights=candidate.renewal is None)
        except ModelError as error:
            raise ModelError(f"The batch calls for a correction, but none can be made. {error}") from None


def _check(run: BatchRun, base: Scorer, holdout: Holdout, *, with_weights: bool = True) -> None:
    base.check_uncorrected()
    if run.correction == "retrain":
        base.check_refittable(allow_version_mismatch=run.allow_version_mismatch, with_weights=with_weights)
    elif run.correction == "adjust" and not holdout.measurement.scored and not _has_scores(base):
        raise ModelError(ONLY_LABELS)


def _has_scores(base: Scorer) -> bool:
    """The holdout may be a log of the labels alone."""
    try:
        return base.answer(base.made_up_rows(), check=False).scores is not None
    except LabelShiftError:
        return False
