"""The candidate against the serving model, on the holdout reweighted to the new class mix."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import logsumexp

from airflow_labelshift.correction.odds import OddsCheck, check_scores
from airflow_labelshift.policy import Policy
from airflow_labelshift.stats.gain import Gain, expected_gain, expected_loss, expected_performance
from airflow_labelshift.stats.losses import SMALLEST_PROBABILITY, reweight_scores, row_losses
from airflow_labelshift.stats.predictions import Predictions


@dataclass(frozen=True)
class Scored:
    """A model's predictions for holdout rows, and those rows' class indices."""

    predictions: Predictions
    labels: NDArray[np.intp]

    def table(self, *, soft: bool) -> NDArray[np.float64]:
        """The probabilities, or else the predictions as rows of 0 and 1."""
        if soft and self.predictions.scores is not None:
            return self.predictions.scores
        return np.eye(self.predictions.n_classes)[self.predictions.predicted]

    def predicts_likeliest(self) -> bool:
        return bool((self.table(soft=True).argmax(axis=1) == self.predictions.predicted).all())

    def row_weights(self, prevalence: NDArray[np.float64]) -> NDArray[np.float64]:
        """Weights that give the rows the class shares ``prevalence``."""
        return np.asarray(prevalence[self.labels] / np.bincount(self.labels)[self.labels])


@dataclass(frozen=True)
class Comparison:
    """Whether the candidate should serve, why, and the figures behind that."""

    wins: bool
    reason: str
    metric: str
    figures: dict[str, float | None]
    odds_moved: bool | None
    offset: list[float] | None

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def fit_offset(base: Scored, source_prevalence: NDArray[np.float64]) -> NDArray[np.float64]:
    """One factor per class that makes the base's mean probabilities match the mix it was deployed for."""
    logs = np.log(np.maximum(base.table(soft=True), SMALLEST_PROBABILITY))
    rows = base.row_weights(source_prevalence)

    def loss(bias: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        totals = logsumexp(logs + bias, axis=1)
        mean = rows @ np.exp(logs + bias - totals[:, None])
        return rows @ totals - source_prevalence @ bias, mean - source_prevalence

    start = np.zeros(len(source_prevalence))
    options = {"ftol": 1e-13, "gtol": 1e-9}
    bias = minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=[(-12, 12)] * len(start), options=options
    ).x
    return np.asarray(np.exp(bias - bias.mean()))


def compare(
    *,
    base: Scored,
    serving: Scored,
    candidate: Scored,
    source_prevalence: NDArray[np.float64],
    prevalence: NDArray[np.float64],
    covariance: NDArray[np.float64] | None,
    policy: Policy,
    weights: NDArray[np.float64] | None,
    threshold: float | None = None,
    positive: int = -1,
    design_effect: float = 1.0,
) -> Comparison:
    """Judge a candidate on the same rows as ``serving``. Without ``weights`` the odds are not checked."""
    soft = all(model.predictions.scores is not None for model in (base, serving, candidate))
    metric = policy.metric if soft or policy.metric == "cost" else "error_rate"
    offset = fit_offset(base, source_prevalence) if soft else None
    labels = serving.labels

    def losses(table: NDArray[np.float64]) -> NDArray[np.float64]:
        return row_losses(table, labels, metric=metric, costs=policy.costs)

    # A cut or a cost was chosen for the scores as they are, so such decisions are judged as they are.
    own_cut = threshold is not None or not base.predicts_likeliest()
    as_decided = metric == "cost" or (metric == "error_rate" and own_cut)

    def model_losses(model: Scored) -> NDArray[np.float64]:
        if offset is None or as_decided:
            return losses(model.table(soft=False))
        return losses(reweight_scores(model.table(soft=True), offset))

    gain = expected_gain(
        model_losses(serving), model_losses(candidate), labels, prevalence=prevalence, covariance=covariance
    )
    gain = replace(gain, standard_error=gain.standard_error * design_effect**0.5)
    odds = None
    if weights is not None:
        odds = check_scores(
            base.table(soft=soft),
            candidate.table(soft=soft),
            weights=weights,
            base_rows=base.row_weights(prevalence),
            candidate_rows=candidate.row_weights(prevalence),
        )
    commonest = np.full(len(labels), prevalence.argmax())
    constant = np.tile(prevalence, (len(labels), 1))
    baseline = losses(np.eye(len(prevalence))[commonest] if metric in ("error_rate", "cost") else constant)
    figures = {
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_share": gain.share,
        "odds_progress": odds.progress if odds else None,
        "serving_loss": gain.serving_loss,
        "candidate_loss": gain.candidate_loss,
        "baseline_loss": expected_loss(baseline, labels, prevalence),
    }
    decisions = {
        "serving": serving.predictions.predicted,
        "candidate": candidate.predictions.predicted,
        "baseline": commonest,
    }
    for name, predicted in decisions.items():
        figures |= _operating_point(name, predicted, labels, prevalence, positive)
    lost_scores = serving.predictions.scores is not None and candidate.predictions.scores is None
    wins, reason = _verdict(gain, metric, odds, lost_scores)
    return Comparison(
        wins=wins,
        reason=reason,
        metric=metric,
        figures={
            name: value if value is not None and np.isfinite(value) else None
            for name, value in figures.items()
        },
        odds_moved=odds.moved if odds else None,
        offset=None if offset is None else np.log(offset).tolist(),
    )


def _operating_point(
    name: str,
    predicted: NDArray[np.intp],
    labels: NDArray[np.intp],
    prevalence: NDArray[np.float64],
    positive: int,
) -> dict[str, float]:
    """What production would see: the model's own decisions, with nothing removed."""
    performance = expected_performance(predicted, labels, prevalence)
    return {
        f"{name}_accuracy": performance.accuracy,
        f"{name}_alert_rate": float(performance.predicted_share[positive]),
        f"{name}_precision": float(performance.precision[positive]),
        f"{name}_recall": float(performance.recall[positive]),
    }


def _verdict(gain: Gain, metric: str, odds: OddsCheck | None, lost_scores: bool) -> tuple[bool, str]:
    if lost_scores:
        return False, "The candidate gives only labels; the serving model gives probabilities."
    if odds is not None and not odds.moved:
        return False, f"The candidate's odds did not move as asked: {odds.fault}."
    name = {"log_loss": "log-loss", "brier": "Brier score"}.get(metric, metric.replace("_", " "))
    change = (
        f"At the new class mix the candidate's {name} is {gain.candidate_loss:.4g} "
        f"against the serving model's {gain.serving_loss:.4g}"
    )
    if gain.value > 0:
        change += f", a gain of {gain.share:.1%} whose lower bound, {gain.low / gain.serving_loss:.1%},"
        if gain.low > 0:
            return True, f"{change} is above zero."
        return False, f"{change} is not above zero. A larger holdout could tell."
    return False, f"{change}, which is no gain."
