"""The candidate against the serving model: on labelled rows, or on the holdout at the new class mix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from airflow_labelshift.correction.build import Build
from airflow_labelshift.correction.odds import OddsCheck, check_scores
from airflow_labelshift.policy import Policy
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.stats.arrays import Floats, Indices, finite
from airflow_labelshift.stats.gain import Gain, expected_gain
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Labels, Paired, paired_gain
from airflow_labelshift.stats.losses import label_losses, reweight_scores
from airflow_labelshift.stats.predictions import Measurement, Predictions, concatenate
from airflow_labelshift.stats.segments.gains import SegmentGains, gains_at_mixes, gains_on_labels
from airflow_labelshift.stats.segments.mixes import SegmentResult
from airflow_labelshift.stats.segments.rows import OwnWeights


@dataclass(frozen=True)
class Comparison:
    """Whether the candidate should serve, why, and the figures behind that."""

    wins: bool
    reason: str
    metric: str
    figures: dict[str, float | None]
    odds_moved: bool | None
    offset: list[float] | None
    basis: str = "scores"

    @property
    def alert_rates(self) -> tuple[float, float] | None:
        """The share of rows predicted as the positive class, by the serving model and by the candidate."""
        before, after = (self.figures.get(f"{model}_alert_rate") for model in ("serving", "candidate"))
        return None if before is None or after is None else (before, after)

    def exceeds(self, max_alert_rate: float | None) -> bool:
        """A candidate that lowers the alert rate never does, however high that stays."""
        before, after = self.alert_rates or (0.0, 0.0)
        return max_alert_rate is not None and after > max(before, max_alert_rate)


@dataclass(frozen=True)
class BySegment:
    """The batch's segments, and the candidate's own weights for some. The base is never held back by any."""

    results: Sequence[SegmentResult]
    weights: OwnWeights | None

    @property
    def present(self) -> list[SegmentResult]:
        return [each for each in self.results if each.rows and each.holdout_rows]

    @property
    def apart(self) -> list[SegmentResult]:
        return [each for each in self.present if each.is_apart or str(each.name) in (self.weights or ())]

    @property
    def rest_rows(self) -> int:
        return sum(each.rows for each in self.present) - sum(each.rows for each in self.apart)


def compare(
    holdout: Holdout,
    labels: Indices,
    serving: Predictions,
    candidate: Predictions,
    *,
    policy: Policy,
    prevalence: Floats,
    covariance: Floats | None = None,
    weights: Floats | None = None,
    by_segment: BySegment | None = None,
) -> Comparison:
    """Judge two models on the holdout's rows, ordered as ``labels``. With ``weights``, check the odds.

    Segments that are apart count at their own mix, and the rest at ``prevalence``.
    """
    segments = serving.segments if by_segment else None
    apart = by_segment.apart if by_segment and segments else []
    rest = (
        np.flatnonzero(segments.among([str(each.name) for each in apart]) < 0)
        if segments
        else np.arange(len(labels))
    )
    sizes = np.array(
        [by_segment.rest_rows if by_segment and apart else 1, *(each.rows for each in apart)], float
    )
    sizes[0] *= bool(len(rest))
    shares = sizes / sizes.sum()
    rows = np.zeros(len(labels))
    rows[rest] = shares[0] * _at_mix(labels[rest], prevalence)
    for each, share in zip(apart, shares[1:], strict=True):
        rows += share * _in_segment(serving, labels, each)
    contest = _Contest(holdout, labels, rows / rows.sum(), serving, candidate, policy)
    before, after = (table[np.arange(len(labels)), labels] for table in contest.losses)
    gain = expected_gain(
        before[rest], after[rest], labels[rest], prevalence=prevalence, covariance=covariance
    )
    if segments and apart:
        gain = gains_at_mixes(apart, segments, labels, before, after).with_rest(gain, shares)
    design_effect = float((holdout.class_rows / holdout.effective_class_rows).max())
    gain = replace(gain, standard_error=gain.standard_error * design_effect**0.5)
    odds = None if weights is None else _check_odds(contest, weights, prevalence, by_segment)
    result = contest.result(gain, because("at_new_mix"), odds=odds)
    if not (segments and by_segment and by_segment.present and by_segment.weights is not None):
        return result
    return _unless_harmful(result, gains_at_mixes(by_segment.present, segments, labels, before, after))


def _at_mix(labels: Indices, mix: Floats) -> Floats:
    return np.asarray((mix / np.maximum(np.bincount(labels, minlength=len(mix)), 1))[labels])


def _in_segment(model: Predictions, labels: Indices, segment: SegmentResult) -> Floats:
    """Row weights that give one segment its mix, and the others nothing."""
    assert model.segments is not None
    weights, rows = np.zeros(len(labels)), np.flatnonzero(model.segments.among([str(segment.name)]) == 0)
    weights[rows] = _at_mix(labels[rows], segment.prevalence)
    return weights


def _check_odds(contest: "_Contest", weights: Floats, mix: Floats, by_segment: BySegment | None) -> OddsCheck:
    """Where segments have weights of their own, in the one that is given the strongest."""
    holdout, own = contest.holdout, (by_segment and by_segment.weights) or {}
    base, moved = (_table(model, contest.is_soft) for model in (holdout.predictions, contest.candidate))
    rows = holdout.row_weights(mix), _at_mix(contest.labels, mix)
    apart = [each for each in (by_segment.apart if by_segment else ()) if str(each.name) in own]
    if first := max(apart, key=lambda each: each.rows * np.ptp(np.log(own[str(each.name)])), default=None):
        weights = np.array(own[str(first.name)])
        rows = (
            _in_segment(holdout.predictions, holdout.labels, first),
            _in_segment(contest.serving, contest.labels, first),
        )
    return check_scores(base, moved, weights=weights, base_rows=rows[0], candidate_rows=rows[1])


def _unless_harmful(comparison: Comparison, gains: SegmentGains) -> Comparison:
    for name, share in gains.harms().items() if comparison.wins else ():
        reason = because("harms_segment", won=comparison.reason, segment=str(name), share=share)
        return replace(comparison, wins=False, reason=str(reason))
    return comparison


def compare_on_labels(
    holdout: Holdout,
    batches: Sequence[tuple[Labels, Predictions]],
    shares: Floats,
    *,
    policy: Policy,
    surely: bool,
    may_harm: bool = False,
) -> Comparison:
    """Each batch has the serving model's predictions, then the candidate's, and counts for its share.

    With ``surely``, the gain must be beyond its error, and reach the policy's ``min_gain``.
    With ``may_harm``, what it does to single segments is not looked at.
    """
    served = [rows for rows, _ in batches]
    weights = [
        rows.weights * share / rows.weights.sum()
        for rows, share in zip(served, shares / shares.sum(), strict=True)
    ]
    contest = _Contest(
        holdout,
        np.concatenate([rows.labels for rows in served]),
        np.concatenate(weights),
        concatenate(rows.predictions for rows in served),
        concatenate(candidate for _, candidate in batches),
        policy,
    )
    ends = np.cumsum([len(rows.labels) for rows in served])[:-1]
    design_effect = float((holdout.class_rows / holdout.effective_class_rows).max())
    sized = [rows.weights * rows.effective_rows / design_effect / rows.weights.sum() for rows in served]
    chances = (holdout.scores_of(contest.serving) + holdout.scores_of(contest.candidate)) / 2
    chances = chances if holdout.offset is None else reweight_scores(chances, holdout.offset)
    parts = (np.split(each, ends) for each in (*contest.losses, chances, contest.labels))
    gain = paired_gain([Paired(*each) for each in zip(*parts, sized, strict=True)], shares)
    where = because("on_labels", rows=len(contest.labels))
    result = replace(contest.result(gain, where, surely=surely), basis="labels")
    if result.wins and surely and gain.share < policy.min_gain:
        return replace(
            result, wins=False, reason=str(because("slight", won=result.reason, least=policy.min_gain))
        )
    if may_harm or contest.serving.segments is None:
        return result
    before, after = (table[np.arange(len(contest.labels)), contest.labels] for table in contest.losses)
    worth = float(min(np.concatenate(sized).sum(), 1 / (contest.weights @ contest.weights)))
    return _unless_harmful(
        result, gains_on_labels(contest.serving.segments, contest.weights, before, after, worth=worth)
    )


def unless_faulty(comparison: Comparison, build: Build | None) -> Comparison:
    """A gain from the weights can hide what a refit lost, so a faulty one loses whatever its figures."""
    if build is None or build.fault is None:
        return comparison
    reason = build.fault if comparison.wins else f"{comparison.reason} {build.fault}"
    return replace(comparison, wins=False, reason=reason)


def by_weights(built: Comparison, gain: Gain) -> Comparison:
    """For labels without features: what they show of the weights, less what the build falls short of them.

    ``built`` has the candidate against the base times those weights, on the holdout.
    """
    if built.odds_moved is False or built.figures["gain"] is None:
        return replace(built, figures={"odds_progress": built.figures["odds_progress"]}, basis="labels")
    gain = replace(gain, value=gain.value + min(built.figures["gain"], 0))
    grounds = _grounds(gain, built.metric, because("by_weights"), surely=False)
    figures = _gain_figures(gain) | {"odds_progress": built.figures["odds_progress"]}
    return replace(built, wins=gain.value > 0, reason=str(grounds), figures=figures, basis="labels")


@dataclass(frozen=True, eq=False)
class _Contest:
    """Two models on the same labelled rows, whose weights sum to 1."""

    holdout: Holdout
    labels: Indices
    weights: Floats
    serving: Predictions
    candidate: Predictions
    asked: Policy

    @property
    def is_soft(self) -> bool:
        return all(
            model.scores is not None for model in (self.holdout.predictions, self.serving, self.candidate)
        )

    @property
    def policy(self) -> Policy:
        return (
            self.asked
            if self.is_soft or self.asked.metric == "cost"
            else replace(self.asked, metric="error_rate")
        )

    @property
    def losses(self) -> tuple[Floats, Floats]:
        base, metric = self.holdout.predictions, self.policy.metric
        offset = self.holdout.offset if self.is_soft else None
        # A cut or a cost was chosen for the scores as they are, so such decisions are judged as they are.
        own_cut = (
            self.holdout.measurement.threshold is not None
            or (_table(base, True).argmax(axis=1) != base.predicted).any()
        )
        as_decided = metric == "cost" or (metric == "error_rate" and own_cut)
        before, after = (
            self._losses(
                _table(model, False)
                if offset is None or as_decided
                else reweight_scores(_table(model, True), offset)
            )
            for model in (self.serving, self.candidate)
        )
        return before, after

    def result(
        self, gain: Gain, where: Reason, *, odds: OddsCheck | None = None, surely: bool = True
    ) -> Comparison:
        k, rows, positive = len(self.holdout.classes), len(self.labels), self.holdout.measurement.positive
        mix = np.bincount(self.labels, self.weights, k)
        commonest = np.full(rows, mix.argmax())
        constant = np.eye(k)[commonest] if self.policy.judges_decisions else np.tile(mix, (rows, 1))
        figures = _gain_figures(gain) | {
            "odds_progress": odds.progress if odds else None,
            "baseline_loss": float(
                self.weights @ self._losses(constant.astype(float))[np.arange(rows), self.labels]
            ),
        }
        for name, predicted in (
            ("serving", self.serving.predicted),
            ("candidate", self.candidate.predicted),
            ("baseline", commonest),
        ):
            # What production would see: the model's own decisions, with nothing removed.
            alerts = float(self.weights @ (predicted == positive))
            hits = float(self.weights @ ((predicted == positive) & (self.labels == positive)))
            figures |= {
                f"{name}_accuracy": float(self.weights @ (predicted == self.labels)),
                f"{name}_alert_rate": alerts,
                f"{name}_precision": hits / alerts if alerts else None,
                f"{name}_recall": hits / mix[positive] if mix[positive] else None,
            }
        lost_scores = self.serving.scores is not None and self.candidate.scores is None
        fault = because("only_labels") if lost_scores else odds.fault if odds else None
        grounds = fault or _grounds(gain, self.policy.metric, where, surely=surely)
        offset = self.holdout.offset if self.is_soft else None
        return Comparison(
            wins=grounds.code in ("wins", "better"),
            reason=str(grounds),
            metric=self.policy.metric,
            figures={name: finite(value) for name, value in figures.items()},
            odds_moved=fault is None if odds else None,
            offset=None if offset is None else np.log(offset).tolist(),
        )

    def _losses(self, table: Floats) -> Floats:
        return label_losses(table, Measurement(self.holdout.classes), self.policy)


def _gain_figures(gain: Gain) -> dict[str, float | None]:
    losses = {"serving_loss": gain.serving_loss, "candidate_loss": gain.candidate_loss}
    return {"gain": gain.value, "gain_low": gain.low, "gain_share": gain.share, **losses}


def _table(model: Predictions, soft: bool) -> Floats:
    """The probabilities, or else the predictions as rows of 0 and 1."""
    return model.scores if soft and model.scores is not None else np.eye(model.n_classes)[model.predicted]


def _grounds(gain: Gain, metric: str, where: Reason, *, surely: bool) -> Reason:
    losses = because(
        "losses", where=where, metric=metric, candidate=gain.candidate_loss, serving=gain.serving_loss
    )
    if gain.value <= 0:
        return because("loses", losses=losses)
    code = "wins" if gain.low > 0 else "unsure" if surely else "better"
    return because(code, losses=losses, share=gain.share, low=gain.low / gain.serving_loss)
