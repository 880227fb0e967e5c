"""Open a run's base, or the log that stands in for it, and check that it can be corrected."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields
from functools import cache, partial
from typing import Any

from airflow_labelshift.data import Readable
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.errors import ConfigurationError, DataError, LabelShiftError, ModelError
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import ONLY_LABELS, Scorer
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.sources import LoggedPredictions
from airflow_labelshift.stats.fit import MixtureFit, fit_mixture
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.summary import BatchSummary
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.predictors import Adjusted, VersionedLog, as_version, version_column
from airflow_labelshift.steps.scoring import summarize_batch
from airflow_labelshift.tracking import corrections, registry
from airflow_labelshift.tracking.holdouts import HoldoutFile
from airflow_labelshift.tracking.model_files import downloaded
from airflow_labelshift.tracking.session import Session

log = logging.getLogger(__name__)

# Scores are another version's if, as declared, their fit has a p-value this low, and as that version's
# at most this share of the excess chi-square is left.
_POOR_FIT, _MOST_LEFT = 1e-4, 0.25


@contextmanager
def loaded(session: Session, uri: str, environment: str | None) -> Iterator[Scorer]:
    """Download and open a model for the length of a `with` block."""
    with downloaded(session, uri) as folder, open_scorer(folder, environment) as scorer:
        yield scorer


def load(run: OpenRun, uri: str | None = None) -> AbstractContextManager[Scorer]:
    """The same in the run's environment, and by default for its base."""
    return loaded(run.session, uri or run.base_uri, run.environment)


@contextmanager
def scorer_for(
    run: OpenRun, source: Readable, *, zones: Mapping[str, str] | None = None
) -> Iterator[Scorer | None]:
    """Yield the base, or None for logged predictions, which then read as the base's scores.

    `zones` are the time zones in which columns are scored, by default those of the run's holdout.
    """
    if not run.has_model:
        _require_raw_scores(source)
        yield None
        return
    if (logged := source.logged) is None:
        with load(run) as base:
            base.zones = run.read("holdout", HoldoutFile).zones if zones is None else zones
            yield base
        return
    source.logged = _as_base_log(run, logged)
    try:
        yield None
    finally:
        source.logged = logged


def _require_raw_scores(source: Readable) -> None:
    """Logged labels would follow the exported cut-off, and there are no versions to tell scores apart by."""
    logged = source.logged
    if logged is None or logged.scores is None or logged.prediction or logged.model_version is not None:
        raise ConfigurationError(
            f"This gate has no model_uri, so {source.description} must be LoggedPredictions(..., scores=...) "
            "with the model's raw probabilities, and without prediction or model_version. Pass the cut-off "
            "as threshold, and give each new model a gate_id of its own. Or else pass model_uri."
        )


def _as_base_log(run: OpenRun, logged: LoggedPredictions) -> LoggedPredictions:
    """Return a log that reads as the base's scores. Refuse a version whose scores cannot be converted."""
    if logged.model_version is None:
        if run.model_version != run.base:
            raise ConfigurationError(
                f"The correction in version {run.model_version} serves, and the logged predictions do not "
                f"say which version made them. {_why(run)} Declare the base's scores with "
                f"LoggedPredictions(..., model_version={run.base_version}), or give as model_version the "
                "column with each row's."
            )
        return logged
    look_up = cache(partial(_adjusted, run))
    if version_column(logged) is None and look_up(as_version(logged.model_version)) is None:
        return logged
    return VersionedLog(
        **_arguments(logged),
        look_up=look_up,
        everything=lambda: {
            run.base_version,
            *(str(each.version) for each in registry.list_versions(run.session, run.watch.name)),
        },
    )


def check_log(run: OpenRun, target: Readable, holdout: Holdout, summary: BatchSummary) -> list[Reason]:
    """Refuse scores that are plainly not of the version that they are declared as. Return any notes."""
    if (logged := target.logged) is None or not run.has_model:
        return []
    notes = [because("note_log_the_base", version=run.base_version)] * (run.correction == "retrain")
    if run.model_version == run.base or not summary.rows or summary.sample is None:
        return notes
    declared = _fit(holdout, summary)
    if declared.pvalue > _POOR_FIT:
        return notes
    serving = corrections.read_correction(run.session, run, run.model_version)
    stated = None if version_column(logged) else as_version(logged.model_version)
    suspects: dict[str, Adjusted | None] = {run.base_version: None}
    if serving:
        suspects[run.model_version] = Adjusted(run.model_version, serving.classes, serving.transform)
    for version, adjusted in suspects.items():
        if version != stated and _explains(adjusted, version, target, holdout, declared):
            made_by = "the base" if adjusted is None else "the correction that serves"
            raise DataError(
                f"The logged scores are declared with model_version={logged.model_version!r}, but are "
                f"plainly those of version {version}, {made_by}: as declared no class mix explains them, "
                f"and as that version's one does. {_why(run)} Correct model_version, or what serving logs."
            )
    return notes


def _explains(
    adjusted: Adjusted | None, version: str, target: Readable, holdout: Holdout, declared: MixtureFit
) -> bool:
    assert target.logged is not None
    arguments: dict[str, Any] = {**_arguments(target.logged), "model_version": version, "prediction": None}
    source = target.with_logged(VersionedLog(**arguments, look_up=lambda _: adjusted, is_exact=False))
    try:
        fit = _fit(holdout, summarize_batch(source, None, holdout.measurement))
    except LabelShiftError:
        return False
    return fit.statistic - fit.degrees < _MOST_LEFT * (declared.statistic - declared.degrees)


def _fit(holdout: Holdout, summary: BatchSummary) -> MixtureFit:
    return fit_mixture(holdout.rounded(summary.decimals), summary)


def _arguments(logged: LoggedPredictions) -> dict[str, Any]:
    return {field.name: getattr(logged, field.name) for field in fields(LoggedPredictions)}


def _adjusted(run: OpenRun, version: str) -> Adjusted | None:
    # Unless the base is registered elsewhere, and its number there is a correction's here.
    if version == run.base_version and (run.base == version or version != run.model_version):
        return None
    is_ours, own = corrections.relation_to_base(run.session, run, version)
    if is_ours and own is None:
        return None
    if is_ours and own is not None and own.method == "adjust":
        return Adjusted(version, own.classes, own.transform, own.cut)
    cause = (
        "It was refitted, so no weights lead from its scores back to the base's. Have serving log the base's "
        f"scores too, declared with model_version={run.base_version}, or use correction='adjust'"
        if is_ours
        else "It is neither that base nor a registered correction of it. Leave its rows out"
    )
    raise ConfigurationError(
        f"The logged predictions are from version {version}. {_why(run)} {cause}, or pass the features "
        "instead."
    )


def _why(run: OpenRun) -> str:
    return (
        f"The gate measures with the base, {run.base_uri}: it would take any other version's scores for a "
        "shift, and a correction's own effect would compound on every run."
    )


def check_at_the_start(run: OpenRun, base: Scorer, holdout: Holdout) -> None:
    """Refuse a base that cannot be corrected. Without `environment` only warn, so that a gate can watch."""
    try:
        _check(run, base, holdout)
    except ModelError as error:
        if run.environment is not None:
            raise
        log.warning("This gate will fail when a batch calls for a correction. %s", error)


def check_before_promising(run: OpenRun, candidate: Candidate, holdout: Holdout) -> None:
    """Refuse a new model that cannot be built, before any verdict is recorded."""
    is_new = candidate.renewal or candidate.reference
    if not is_new or run.correction is None or (run.correction == "adjust" and holdout.measurement.scored):
        return
    with load(run) as base:
        try:
            _check(run, base, holdout, with_weights=candidate.renewal is None)
        except ModelError as error:
            raise ModelError(f"The batch calls for a correction, but none can be made. {error}") from None


def _check(run: OpenRun, base: Scorer, holdout: Holdout, *, with_weights: bool = True) -> None:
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
