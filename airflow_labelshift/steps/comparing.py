"""Compare a run's candidate with the serving model, on labelled rows if it can be, or else on the holdout."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.comparison import (
    BySegment,
    Comparison,
    by_weights,
    compare_on_labels,
    unless_faulty,
)
from airflow_labelshift.data import Readable
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.errors import ConfigurationError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.memory import Correction
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Segmented, Weights
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.steps.candidates import judge_candidate
from airflow_labelshift.steps.labels import score_trial
from airflow_labelshift.steps.loading import loaded
from airflow_labelshift.steps.record import (
    Plan,
    upgraded,
)
from airflow_labelshift.tracking.batch_run import BatchRun
from airflow_labelshift.tracking.documents import read_document
from airflow_labelshift.tracking.label_book import read_book
from airflow_labelshift.tracking.session import Session


def compare_candidate(
    session: Session,
    run: BatchRun,
    uri: str,
    gate: Gate,
    holdout: Holdout,
    *,
    rows: Readable,
    labels: LateSource | None,
    plan: Plan,
    policy: Policy,
    correction: Correction | None,
    build: Build | None,
) -> Comparison:
    """`rows` are the holdout's. A winner's reason gives the alert rate, wherever that means something."""
    comparison = _compare_on_labels(session, run, uri, gate, holdout, labels, plan, policy) or _compare(
        session, run, uri, holdout, rows, correction, plan, policy
    )
    comparison = unless_faulty(comparison, build)
    if keys := list(plan.changed_segments):
        said = because("own_weights", comparison=comparison.reason, count=len(keys), names=show(keys))
        comparison = replace(comparison, reason=str(said))
    has_alerts = len(holdout.classes) == 2 or policy.max_alert_rate is not None
    if comparison.wins and has_alerts and (rates := comparison.alert_rates):
        said = because("alert_rate", comparison=comparison.reason, before=rates[0], after=rates[1])
        return replace(comparison, reason=str(said))
    return comparison


def _compare_on_labels(
    session: Session,
    run: BatchRun,
    uri: str,
    gate: Gate,
    holdout: Holdout,
    labels: LateSource | None,
    plan: Plan,
    policy: Policy,
) -> Comparison | None:
    """None unless the plan's batches can be read again with their features."""
    judged = [batch for batch in gate.store.labelled() if batch.key in plan.trial] if plan.trial else []
    names = {spelling: batch.key for batch in judged for spelling in batch.spellings}
    if labels and names and not labels.readable.logged:
        survey = read_book(session, upgraded(session, run)).survey
        with (
            loaded(session, uri, run.environment) as candidate,
            loaded(session, run.serving_uri, run.environment) as serving,
        ):
            batches = score_trial(candidate, serving, holdout, labels, names, survey)
        if batches:
            shares = np.array([plan.trial[key] for key in batches])
            surely = bool(plan.renewal or plan.confirms)
            # A segment's gain has been held against that segment's own loss.
            policy = replace(policy, min_gain=0.0) if plan.changed_segments else policy
            return compare_on_labels(
                holdout,
                list(batches.values()),
                shares,
                policy=policy,
                surely=surely,
                may_harm=plan.returns_to_base,
            )
        return Comparison(False, str(because("labels_gone")), policy.metric, {}, None, None, "labels")
    if plan.renewal:
        raise ConfigurationError(
            "A renewed model is judged on labelled rows with their features, and this task finds none. Pass "
            "it the same labels=LateLabels(...) as the gate's test."
        )
    return None


def _compare(
    session: Session,
    run: BatchRun,
    uri: str,
    holdout: Holdout,
    rows: Readable,
    correction: Correction | None,
    plan: Plan,
    policy: Policy,
) -> Comparison:
    own = correction.anchor.own_weights if correction else None
    if plan.gain is not None:
        weights = np.array(correction.weights) if correction else np.ones(len(holdout.classes))
        judge = partial(
            judge_candidate, holdout=holdout, rows=rows, policy=policy, prevalence=holdout.mix_of(weights)
        )
        with loaded(session, uri, run.environment) as candidate:
            with loaded(session, run.base_uri, run.environment) as base:
                built = judge(
                    candidate,
                    base,
                    ideal=weights,
                    weights=weights if correction and not own else None,
                    by_segment=BySegment((), own),
                )
            with loaded(session, run.serving_uri, run.environment) as serving:
                figures = judge(candidate, serving).figures
        judged = by_weights(built, plan.gain)
        rates = {name: figures[name] for name in ("serving_alert_rate", "candidate_alert_rate")}
        return replace(judged, figures=judged.figures | rates)
    results = read_document(session, run.run_id, "segments", Segmented).results if plan.segment else ()
    if correction is None:
        found = read_document(session, run.run_id, "weights", Weights)
        mix: dict[str, Any] = {
            "prevalence": np.array((not plan.at_source and found.prevalence) or found.source_prevalence)
        }
    else:
        anchor = correction.anchor
        mix = {
            "prevalence": anchor.prevalence,
            "covariance": anchor.covariance,
            "weights": np.array(correction.weights),
        }
    with (
        loaded(session, uri, run.environment) as candidate,
        loaded(session, run.serving_uri, run.environment) as serving,
    ):
        return judge_candidate(
            candidate,
            serving,
            holdout=holdout,
            rows=rows,
            policy=policy,
            by_segment=BySegment(results, own),
            **mix,
        )
