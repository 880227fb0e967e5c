"""The typed record of a batch. Each part is stored as `<its name>.json`, and the report is made from them."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from airflow_labelshift.correction.build import Build
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.case import Basis, BatchRecord, Labelled, Numbers
from airflow_labelshift.decision.diagnosis import serving_mix
from airflow_labelshift.decision.labels import fair
from airflow_labelshift.decision.outlook import Outlook
from airflow_labelshift.decision.promotion import PromotionCheck
from airflow_labelshift.gate.arriving import Arriving
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.reasons import Reason
from airflow_labelshift.stats.arrays import finite, listed
from airflow_labelshift.stats.classes import Label
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.segments.mixes import SegmentResult, most_moved_first

PerClass = list[float] | None
Outcome = Literal["lost", "superseded", "challenger", "declined", "promoted", "untried", "dry_run"]


class Confusion(Struct, frozen=True):
    """The base on the holdout. `joint` has the shares of its rows, by predicted and then true class."""

    classes: tuple[Label, ...]
    counts: list[list[int]]
    joint: list[list[float]]
    sigma_min: float
    separation: float | None
    rows: int
    threshold: float | None
    positive_class: Label | None


class Weights(Struct, frozen=True, kw_only=True):
    """The estimate from scores, and `best_*` with labels. `correction_weights` never rule out a class."""

    classes: tuple[Label, ...]
    weights: PerClass
    weights_low: PerClass
    weights_high: PerClass
    prevalence: PerClass
    prevalence_low: PerClass
    prevalence_high: PerClass
    correction_weights: PerClass
    source_prevalence: list[float]
    serving_prevalence: list[float]
    method: str | None
    confidence_level: float
    widening: float
    advice: str | None
    best_prevalence: PerClass = None
    best_prevalence_low: PerClass = None
    best_prevalence_high: PerClass = None
    pooled: tuple[tuple[Label, ...], ...] = ()
    serving_weights: PerClass = None


class Test(Struct, frozen=True):
    """This batch against the `holdout`, or against the `anchor` batch of the serving correction."""

    reference: Literal["holdout", "anchor"]
    method: str | None = None
    statistic: float | None = None
    pvalue: float | None = None


class Decision(Struct, frozen=True, kw_only=True):
    """`serving_version` is the one that the figures describe: for an old batch, what served at its time.

    The `estimated_*` figures are of the latest labelled rows where `estimated_from` is "labels".
    """

    verdict: Verdict
    action: Action
    reason: str
    metric: str
    returns_to_base: bool
    figures: dict[str, float | None]
    grounds: Reason | None = None
    serving_version: str | None = None
    basis: Basis = "scores"
    assumption: str | None = None
    renews: bool = False
    estimated_from: Basis = "scores"
    outlook: Outlook | None = None

    @property
    def cause(self) -> str | None:
        """The code of the leading finding or, if that was blocked, of what blocked it."""
        found = self.grounds.leading if self.grounds else None
        while (
            found and found.code == "blocked" and isinstance(inner := found.figures.get("obstacle"), Reason)
        ):
            found = inner.leading
        return found.code if found else None


class ChangedColumn(Struct, frozen=True):
    name: str
    description: str
    distance: float
    pvalue: float


class Fit(Struct, frozen=True):
    """`columns` is None if the model's inputs were not counted."""

    cells: list[str] | None = None
    observed: PerClass = None
    fitted: PerClass = None
    statistic: float | None = None
    degrees: int | None = None
    pvalue: float | None = None
    distance: float | None = None
    columns: list[ChangedColumn] | None = None


class Segmented(Struct, frozen=True):
    """`results` has those that moved most first. `weights` are their own in this batch's correction."""

    column: str | None
    results: list[SegmentResult]
    from_shares: list[float]
    within_segments: list[float]
    weights: dict[str, Numbers]
    serving_weights: dict[str, Numbers] = {}


class PastBatch(Struct, frozen=True):
    batch_id: str
    batch_time: str | None
    verdict: Verdict
    action: Action
    rows: int
    prevalence: PerClass
    low: PerClass
    high: PerClass
    true_prevalence: PerClass = None


class History(Struct, frozen=True):
    classes: tuple[Label, ...]
    serving_batch_id: str | None
    batches: list[PastBatch]
    arriving: Arriving | None = None


class Approval(Struct, frozen=True):
    decision: Literal["approved", "rejected", "expired"]
    at: str
    by: str | None = None
    user_id: str | None = None


class Progress(Struct, frozen=True, kw_only=True):
    """How far a run's candidate has come. Each step adds to it, so a retry can pick up from there."""

    challenger_before: str | None = None
    candidate_uri: str | None = None
    build: Build | None = None
    comparison: PromotionCheck | None = None
    approval: Approval | None = None
    version: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    awaits_labels: bool = False


class Origin(Struct, frozen=True):
    source: str
    fingerprint: str | None


class Provenance(Struct, frozen=True, kw_only=True):
    """`owner` is another gate that had the alias, and `waiting` an earlier run's unanswered challenger."""

    gate_id: str
    batch_id: str
    batch_time: str
    model_uri: str
    model_name: str
    model_version: str
    base_version: str
    experiment_id: str
    run_id: str
    policy: Policy
    packages: dict[str, str]
    data: dict[str, Origin | None]
    notes: list[str]
    approval: Approval | None = None
    base_name: str | None = None
    owner: str | None = None
    waiting: str | None = None


class Failure(Struct, frozen=True):
    """Made from the run's tags, since a run can fail before it has any document."""

    task_id: str | None
    error: str | None
    gate_id: str
    batch_id: str
    model_uri: str
    run_id: str


class Documents(Struct, frozen=True):
    """`outcome`, `provenance`, `audit` and `failure` exist only in MLflow."""

    confusion: Confusion
    weights: Weights
    test: Test
    verdict: Decision
    fit: Fit
    history: History
    outcome: Progress | None = None
    provenance: Provenance | None = None
    audit: Audit | None = None
    failure: Failure | None = None
    segments: Segmented | None = None

    def to_xcom(self) -> dict[str, object]:
        verdict, weights = self.verdict, self.weights
        answer = {
            "verdict": str(verdict.verdict),
            "action": str(verdict.action),
            "reason": verdict.reason,
            "basis": verdict.basis,
        }
        figures = {"sigma_min": self.confusion.sigma_min, "pvalue": self.test.pvalue}
        best = weights.best_prevalence or weights.prevalence
        return {
            **answer,
            **figures,
            "best_prevalence": best,
            "classes": list(weights.classes),
            "weights": weights.correction_weights,
            **(
                {"segment_weights": {key: list(each) for key, each in self.segments.weights.items()}}
                if self.segments
                else {}
            ),
        }


def describe(assessment: Assessment) -> Documents:
    test, history, holdout = assessment.test, assessment.case.history, assessment.case.holdout
    reference: Literal["holdout", "anchor"] = (
        "anchor" if assessment.diagnosis.is_against_reference else "holdout"
    )
    truths = _true_shares(history.labelled)
    batches = [
        _past_batch(past, truths.get(batch_key(past.batch_id)))
        for past in (*history.batches, assessment.record)
    ]
    return Documents(
        describe_confusion(holdout),
        _weights(assessment, holdout),
        Test(reference, test.method, finite(test.statistic), finite(test.pvalue))
        if test
        else Test(reference),
        _decision(assessment, holdout),
        _fit(assessment),
        History(
            holdout.classes,
            history.serving.reference.batch_id if history.serving else None,
            batches,
            assessment.arriving,
        ),
        segments=_segmented(assessment, holdout),
    )


def _segmented(assessment: Assessment, holdout: Holdout) -> Segmented | None:
    if (split := assessment.split) is None:
        return None
    results, own = (
        most_moved_first(assessment.segments),
        {str(name): each for name, each in assessment.segment_weights.items()},
    )
    moves = split.from_shares.tolist(), split.within_segments.tolist()
    serving = {key: each.weights for key, each in assessment.case.serving.by_segment.items()}
    return Segmented(holdout.measurement.segment, results, *moves, own, serving)


def describe_confusion(holdout: Holdout) -> Confusion:
    classes, measurement = holdout.classes, holdout.measurement
    positive = classes[measurement.positive] if len(classes) == 2 else None
    figures = holdout.sigma_min, finite(holdout.separation), holdout.rows
    return Confusion(
        classes, holdout.counts.tolist(), holdout.joint.tolist(), *figures, measurement.threshold, positive
    )


def _fit(assessment: Assessment) -> Fit:
    fit, changes = assessment.fit, assessment.columns
    columns = None
    if changes is not None:
        columns = [ChangedColumn(each.name, str(each), each.distance, each.pvalue) for each in changes]
    if fit is None:
        return Fit(columns=columns)
    figures = finite(fit.statistic), fit.degrees, finite(fit.pvalue) if fit.degrees else None, fit.distance
    cells = fit.cells.names(assessment.classes)
    return Fit(cells, listed(fit.observed), listed(fit.fitted), *figures, columns)


def _true_shares(labelled: Sequence[Labelled]) -> dict[str, Numbers]:
    """Of the fairly labelled batches, also those so old that their rows were let go."""
    doubts_samples = len(fair(labelled)) < sum(bool(batch.rows) for batch in labelled)
    return {
        batch.key: batch.prevalence
        for batch in labelled
        if batch.outcome.is_usable and batch.is_final and not (doubts_samples and batch.skew)
    }


def _past_batch(past: BatchRecord, truth: Numbers | None) -> PastBatch:
    time = past.batch_time.isoformat() if past.batch_time else None
    shares = map(listed, (past.prevalence, past.low, past.high, truth))
    return PastBatch(past.batch_id, time, past.verdict, past.action, past.rows, *shares)


def _weights(assessment: Assessment, holdout: Holdout) -> Weights:
    estimate = assessment.estimate
    has_labels = any(each.rows for each in assessment.case.history.labelled)
    best = assessment.best_estimate if has_labels and assessment.best_estimate is not estimate else None
    names = (f"{figure}{end}" for figure in ("weights", "prevalence") for end in ("", "_low", "_high"))
    return Weights(
        classes=holdout.classes,
        **{name: listed(getattr(estimate, name, None)) for name in names},
        **{
            f"best_prevalence{end}": listed(getattr(best, f"prevalence{end}", None))
            for end in ("", "_low", "_high")
        },
        correction_weights=listed(assessment.correction_weights),
        source_prevalence=holdout.source_prevalence.tolist(),
        serving_prevalence=serving_mix(assessment.case).tolist(),
        method=estimate.method if estimate else None,
        confidence_level=assessment.policy.confidence_level,
        widening=assessment.widening,
        advice=str(estimate.advice) if estimate and estimate.advice else None,
        pooled=estimate.pooled if estimate else (),
        serving_weights=list(assessment.case.serving.weights),
    )


def _decision(assessment: Assessment, holdout: Holdout) -> Decision:
    test, fit, gain, downside = assessment.test, assessment.fit, assessment.gain, assessment.downside
    figures = {
        "rows": assessment.record.rows,
        "effective_rows": assessment.case.summary.moments.effective_rows,
        "sigma_min": holdout.sigma_min,
        "separation": holdout.separation,
        "statistic": test.statistic if test else None,
        "pvalue": test.pvalue if test else None,
        "evidence": assessment.evidence,
        "evidence_threshold": 1 / assessment.policy.alpha,
        "fit_pvalue": fit.pvalue if fit and fit.degrees else None,
        "fit_distance": fit.distance if fit and fit.degrees else None,
        "misfit": assessment.misfit,
        "widening": assessment.widening,
        "downside_share": downside.share if downside else None,
        "labels_to_settle": downside.labels if downside else None,
        "expected_gain": gain.value if gain else None,
        "expected_gain_low": gain.low if gain else None,
        "expected_gain_share": gain.share if gain else None,
    }
    for name in ("accuracy", "precision", "recall", "loss"):
        figures[f"estimated_{name}"] = getattr(assessment.serving, name, None)
    if segments := assessment.segments.values():
        figures |= {"segments": len(segments), "moved_segments": sum(each.moved for each in segments)}
    return Decision(
        verdict=assessment.verdict,
        action=assessment.action,
        reason=assessment.reason,
        metric=assessment.policy.metric,
        returns_to_base=assessment.returns_to_base,
        figures={name: finite(value) for name, value in figures.items()},
        grounds=assessment.grounds,
        serving_version=assessment.memory.version,
        basis=assessment.basis,
        assumption=str(assessment.assumption) if assessment.assumption else None,
        renews=bool(assessment.candidate and assessment.candidate.renewal),
        estimated_from=assessment.estimated_from,
        outlook=assessment.outlook,
    )
