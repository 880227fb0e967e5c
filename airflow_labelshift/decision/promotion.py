"""The promotion check: a built model against the serving one, by the trial that its forecast won."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from msgspec import structs

from airflow_labelshift.correction.transforms import Transform
from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.decision.judge import (
    Comparison,
    EvalSet,
    compare,
    forecast,
    on_holdout,
    on_labels,
    served,
)
from airflow_labelshift.decision.labels import kept_labels
from airflow_labelshift.decision.performance import performance
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats, finite
from airflow_labelshift.stats.classes import show
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels
from airflow_labelshift.stats.losses import reweight_scores
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.segments.mixes import SegmentResult

# A refit never lands exactly: forests and boosted trees that nearly memorise their rows fall well short.
_LEAST_PROGRESS, _MOST_PROGRESS = 0.25, 2.0
# A miss of this much in log odds is within the noise of any refit.
_NOISE = 0.15
_SEARCHED = 10.0


@dataclass(frozen=True)
class PromotionCheck:
    """Whether the built candidate should serve, why, and the figures behind that."""

    wins: bool
    reason: str
    metric: str
    figures: dict[str, float | None]
    odds_moved: bool | None = None
    offset: list[float] | None = None
    basis: str = "scores"

    @property
    def alert_rates(self) -> tuple[float, float] | None:
        """The share of rows predicted as the positive class, by the serving model and by the candidate."""
        before, after = (self.figures.get(f"{model}_alert_rate") for model in ("serving", "candidate"))
        return None if before is None or after is None else (before, after)


@dataclass(frozen=True)
class OddsCheck:
    """`progress` is the power of the weights that best describes a built model: 0 is the base, 1 exact."""

    progress: float | None = None
    fault: Reason | None = None


def evidence_for(
    candidate: Candidate,
    holdout: Holdout,
    labelled: Sequence[Labelled] | dict[str, Labels],
    segments: Sequence[SegmentResult] = (),
    *,
    holdout_rows: Labels | None = None,
) -> EvalSet:
    """Return the rows of a candidate's trial. No segment may be harmed, unless the candidate is the base.

    `labelled` are the gate's kept rows, or all the rows of each batch by its key.
    """
    trial, present = candidate.trial, [each for each in segments if each.rows and each.holdout_rows]
    if not trial.batches:
        rows = on_holdout(holdout, trial, present, rows=holdout_rows)
    elif isinstance(labelled, dict):
        effect = holdout.design_effect
        sized = {
            key: replace(each, weights=each.weights * each.effective_rows / effect / each.weights.sum())
            for key, each in labelled.items()
        }
        rows = on_labels(holdout, trial, sized)
    else:
        rows = on_labels(holdout, trial, kept_labels(holdout, labelled))
    return rows if candidate.is_base else replace(rows, protected=present)


def check_promotion(
    candidate: Candidate,
    built: Predictions,
    serving: Predictions,
    rows: EvalSet,
    policy: Policy,
    *,
    fault: str | None = None,
) -> PromotionCheck:
    """Judge the `built` candidate by its predictions on `rows`. With a `fault` it always loses."""
    if rows.holdout.predictions.scores is None:
        built, serving = (replace(each, scores=None) for each in (built, serving))
    comparison = compare(built, serving, rows, policy)
    is_tuned = candidate.reference is not None and not rows.trial.batches
    odds = _check_odds(candidate.transform, built, rows) if candidate.transform and is_tuned else None
    if serving.scores is not None and built.scores is None:
        odds = OddsCheck(fault=because("only_labels"))
    where = because("on_labels", rows=len(rows.labels)) if rows.trial.batches else because("at_new_mix")
    figures = _figures(built, serving, rows, comparison, policy)
    return _concluded(
        candidate, comparison, rows.holdout, policy, where=where, odds=odds, fault=fault, figures=figures
    )


def check_adjustment(
    candidate: Candidate, serving: Transform, rows: EvalSet, policy: Policy
) -> PromotionCheck:
    """Judge a candidate that does nothing but transform the base's scores, so that no model need be run."""
    assert candidate.transform is not None
    base = rows.predictions
    before = base if serving.is_identity else served(rows.holdout, serving, base)
    return check_promotion(candidate, served(rows.holdout, candidate.transform, base), before, rows, policy)


def check_by_transform(
    candidate: Candidate,
    serving: Transform,
    rows: EvalSet,
    policy: Policy,
    *,
    built: Predictions,
    holdout_rows: Labels,
    fault: str | None,
) -> PromotionCheck:
    """Judge a candidate on labelled `rows` that have no features, so that no model can be run on them.

    Its transform is judged in its place, less whatever the `built` model loses against that on the holdout.
    """
    holdout, transform = rows.holdout, candidate.transform
    assert transform is not None
    trial = structs.replace(rows.trial, batches={}, prevalence=holdout.mix_of(np.array(transform.weights)))
    known = on_holdout(holdout, trial, rows=holdout_rows)
    shortfall = min(
        compare(built, served(holdout, transform, known.predictions), known, policy).gain.value, 0
    )
    odds = _check_odds(transform, built, known) if candidate.reference or candidate.confirms else None
    comparison = forecast(transform, serving, rows, policy)
    comparison = replace(comparison, gain=replace(comparison.gain, value=comparison.gain.value + shortfall))
    where = because("by_weights")
    return _concluded(candidate, comparison, holdout, policy, where=where, odds=odds, fault=fault, figures={})


def _concluded(
    candidate: Candidate,
    comparison: Comparison,
    holdout: Holdout,
    policy: Policy,
    *,
    where: Reason,
    odds: OddsCheck | None,
    fault: str | None,
    figures: dict[str, float | None],
) -> PromotionCheck:
    """Put a comparison into the words and figures that are stored. `where` names its rows."""
    gain, (before, after) = comparison.gain, comparison.alert_rates
    loss = figures.get("candidate_loss", gain.candidate_loss)
    wins = comparison.wins and not fault and not (odds and odds.fault)
    said = str(odds.fault if odds and odds.fault else _words(comparison, where, loss))
    if fault:
        said = fault if comparison.wins else f"{said} {fault}"
    if keys := list(candidate.changed_segments):
        said = str(because("own_weights", comparison=said, count=len(keys), names=show(keys)))
    if wins and (len(holdout.classes) == 2 or policy.max_alert_rate is not None):
        said = str(because("alert_rate", comparison=said, before=before, after=after))
    figures = {
        **figures,
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_share": gain.share,
        "serving_loss": gain.serving_loss,
        "candidate_loss": loss,
        "serving_alert_rate": before,
        "candidate_alert_rate": after,
        "odds_progress": odds.progress if odds else None,
    }
    return PromotionCheck(
        wins=wins,
        reason=said,
        metric=comparison.loss.metric,
        figures={name: finite(value) for name, value in figures.items()},
        odds_moved=odds.fault is None if odds else None,
        offset=None if comparison.loss.offset is None else np.log(comparison.loss.offset).tolist(),
        basis="labels" if candidate.trial.batches else "scores",
    )


def _check_odds(transform: Transform, built: Predictions, rows: EvalSet) -> OddsCheck:
    """Tell whether a built model's class odds moved from the base's as `transform` asks.

    The power t is where the base, with its odds multiplied by weights ** t, gives the heavier classes as much
    probability as the built model does. That is the closest such model in Kullback-Leibler divergence.
    """
    has_scores, k = built.scores is not None and rows.predictions.scores is not None, built.n_classes
    base, moved = (
        each.scores if has_scores and each.scores is not None else np.eye(k)[each.predicted]
        for each in (rows.predictions, built)
    )
    asked = np.log(transform.apply(np.full(base.shape, 1 / k), rows.predictions.segments))
    asked -= asked.mean(axis=1, keepdims=True)
    span = float(np.ptp(asked, axis=1).max())

    def excess(power: float) -> float:
        return float(
            rows.weights @ ((reweight_scores(base, np.exp(power * asked)) - moved) * asked).sum(axis=1)
        )

    if span < 1e-9:
        return OddsCheck()
    if excess(1) - excess(0) < 1e-9 * span:
        # Probabilities of just 0 and 1 have no odds to multiply; only the direction can be seen.
        return OddsCheck(None, None if excess(0) < 0 else because("odds_unmoved"))
    reach = _SEARCHED / min(1.0, span)
    if excess(-reach) >= 0 or excess(reach) <= 0:
        progress = -reach if excess(-reach) >= 0 else reach
    else:
        progress = float(scipy.optimize.brentq(excess, -reach, reach, xtol=1e-4))
    if _LEAST_PROGRESS <= progress <= _MOST_PROGRESS or abs(progress - 1) * span <= _NOISE:
        return OddsCheck(progress)
    cause = because("weights_lost" if abs(progress) < _LEAST_PROGRESS else "other_sampling")
    return OddsCheck(
        progress, because("odds_missed", asked=np.exp(span), found=np.exp(span * progress), cause=cause)
    )


def _figures(
    built: Predictions, serving: Predictions, rows: EvalSet, comparison: Comparison, policy: Policy
) -> dict[str, float | None]:
    """Return what production would see of each model, beside a baseline that knows only the class mix."""
    k, positive = built.n_classes, rows.holdout.measurement.positive
    mix: Floats = np.bincount(rows.labels, rows.weights, k).astype(np.float64)
    baseline = Predictions(np.full(len(built), mix.argmax()), np.tile(mix, (len(built), 1)), k)
    serving, built, baseline = map(rows.as_acted_on, (serving, built, baseline))
    figures: dict[str, float | None] = {
        "candidate_loss": comparison.loss.mean(built, rows.labels, rows.weights),
        "baseline_loss": replace(comparison.loss, offset=None).mean(baseline, rows.labels, rows.weights),
        "baseline_alert_rate": float(mix.argmax() == positive),
    }
    for name, model in (("serving", serving), ("candidate", built), ("baseline", baseline)):
        found = performance(model, rows.labels, rows.weights, policy=policy, positive=positive)
        figures |= {
            f"{name}_{figure}": getattr(found, figure) for figure in ("accuracy", "precision", "recall")
        }
    return figures


def _words(comparison: Comparison, where: Reason, loss: float | None) -> Reason:
    gain, margin = comparison.gain, comparison.margin
    losses = because(
        "losses",
        where=where,
        metric=comparison.loss.metric,
        net=None if comparison.loss.offset is None else because("offset_removed"),
        candidate=loss,
        serving=gain.serving_loss,
    )
    if gain.value <= 0:
        return because("no_worse" if comparison.wins else "loses", losses=losses)
    is_sure = structs.replace(margin, min_gain=0.0).is_met_by(gain)
    code = ("wins" if gain.low > 0 else "better") if is_sure else "lucky" if gain.low > 0 else "unsure"
    said = because(code, losses=losses, share=gain.share, low=gain.low / gain.serving_loss)
    if is_sure and not margin.is_met_by(gain):
        return because("slight", won=said, least=margin.min_gain)
    for key, share in comparison.harms.items() if is_sure else ():
        return because("harms_segment", won=said, segment=key, share=share)
    return said
