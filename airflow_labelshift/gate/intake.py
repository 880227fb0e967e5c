"""From a batch's rows and what is known of their labels, to the event that memory keeps and to its audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

import numpy as np
from msgspec import structs

from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.decision.case import BatchRecord, Labelled, Place
from airflow_labelshift.decision.diagnosis import try_estimate
from airflow_labelshift.decision.labels import skew_limit
from airflow_labelshift.gate.audit import (
    AUDIT_ALPHA,
    Audit,
    audit_expected,
    audit_sample,
    examine_sample,
    skew_of,
    unmeasured,
)
from airflow_labelshift.gate.label_faults import lacks_flagged_outcomes, unrelated_to_scores
from airflow_labelshift.gate.pending import BEFORE_ALL_TIMES, Feed, clock
from airflow_labelshift.policy import Action, AuditOutcome, Policy, Verdict
from airflow_labelshift.reasons import because
from airflow_labelshift.stats.arrays import Floats, Indices
from airflow_labelshift.stats.delays import Arrivals, count_rows, quartiles, turned_from
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import PENDING, KeptRows, Labels, Outcomes, keep_partial, keep_rows
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.stats.summary import measure_moments, summarize

# Dated labels are counted at this many ages, which is about every day of a delay of two months.
_DATED_LOOKS = 64


@dataclass(frozen=True, eq=False)
class Intake:
    """Takes in the labels that one run finds.

    Attributes
    ----------
    earlier
        The labelled batches as they were stored before this run, oldest first.
    now
        The place of the batch that the gate has reached.
    alpha
        The chance of a false finding in an audit.
    is_inherited
        Whether `earlier` is of the base that this one has renewed, whose scores were in other quartiles.
    """

    holdout: Holdout
    policy: Policy
    earlier: Sequence[Labelled]
    now: Place
    alpha: float = AUDIT_ALPHA
    is_inherited: bool = False

    @cached_property
    def _feed(self) -> Feed:
        batches = filter(None, (each.in_order_of(self.holdout.classes) for each in self.earlier))
        return Feed(self.holdout, list(batches), clock(self.now))

    @cached_property
    def _arrivals(self) -> dict[str, Arrivals]:
        usable = (each for each in self._feed.batches if each.outcome != AuditOutcome.UNRELATED)
        return {each.key: each.arrivals for each in usable if each.arrivals}

    def can_audit(self, batch: Labelled) -> bool:
        """Tell whether a batch whose audit was pending can have one now, though its labels are the same."""
        feed, own = self._feed, batch.in_order_of(self.holdout.classes)
        if batch.outcome != AuditOutcome.PENDING or not feed.delays or not own or feed.lacks_outcomes(own):
            return False
        found = feed.complete(own, now=clock(self.now))
        return bool(found.rows and found.is_fair if found else own.rows)

    def take_in(
        self,
        rows: Outcomes,
        batch: BatchRecord,
        *,
        place: Place,
        served: Predictions | None = None,
        is_assessed: bool = True,
    ) -> tuple[Labelled, Audit]:
        """Return a batch's event and audit. `served` are the predictions of the version that served it."""
        holdout, served = self.holdout, rows.predictions if served is None else served
        arrivals, rows = self._arrived(rows, batch, place), rows.with_default()
        known, k = rows.known, len(holdout.classes)
        event = Labelled(
            record=batch,
            is_assessed=is_assessed,
            place=place,
            classes=holdout.classes,
            count=known.count,
            outcome=AuditOutcome.PENDING,
            prevalence=tuple(holdout.source_prevalence.tolist()),
            variance=(0.25,) * k,
            skew=(),
            expected_loss=holdout.log_loss,
            rows=None,
            arrivals=arrivals,
            known=0.0,
        )
        if not known.count:
            return event, unmeasured(batch, known, holdout, AuditOutcome.PENDING, because("none_known"))
        sample, limit = examine_sample(holdout, known, batch), skew_limit(k)
        size, shares = known.effective_rows / sample.design_effect, sample.best_shares
        skew = () if sample.skew is None else tuple(np.clip(sample.skew, -limit, limit).tolist())
        event = replace(
            event,
            prevalence=tuple(shares.prevalence.tolist()),
            variance=tuple(shares.variance.tolist()),
            skew=skew,
            expected_loss=holdout.log_loss_at(shares.prevalence),
            known=1.0,
        )
        if not sample.is_fair and self._is_empty_holdback(rows, place):
            audit = unmeasured(batch, known, holdout, AuditOutcome.INCONCLUSIVE, because("none_let_through"))
            return replace(event, outcome=AuditOutcome.UNREPRESENTATIVE), audit
        for outcome, fault in (
            (AuditOutcome.UNRELATED, unrelated_to_scores(holdout, known, batch, is_fair=sample.is_fair)),
            (AuditOutcome.UNREPRESENTATIVE, lacks_flagged_outcomes(holdout, rows, batch, sample.is_fair)),
        ):
            if fault:
                return replace(event, outcome=outcome), unmeasured(batch, known, holdout, outcome, fault)

        kept, positions = self._partial(rows, batch, sample.design_effect)
        event = replace(
            event,
            rows=keep_rows(holdout, known, size=size) if sample.is_fair else None,
            partial=kept if sample.skew is not None else None,
        )
        found = self._feed.complete(replace(event, partial=kept), now=clock(self.now))
        is_silent = arrivals.default is not None and not self._feed.delays
        if is_filled := self._feed.lacks_outcomes(event):
            # Rows that were only filled in are no sign that outcomes have been loaded.
            event = replace(event, arrivals=replace(arrivals, news=()))
        if is_silent or is_filled:
            audit = unmeasured(batch, known, holdout, AuditOutcome.PENDING, because("silence_unsettled"))
        # A sample that scores like its batch is audited as one, until its delays are known.
        elif found is None or (not found.known and sample.is_fair and sample.skew is not None):
            as_served = replace(known, predictions=served.take(rows.is_known))
            audit = audit_sample(holdout, sample, as_served, policy=self.policy, alpha=self.alpha)
        else:
            whole, origins = found.rows if found.is_fair else None, found.origins
            expected = (
                Labels(whole.labels, served.take(positions[origins]), whole.weights, known.count)
                if whole
                else None
            )
            audit = audit_expected(holdout, batch, known, found.shares, expected, policy=self.policy)
        audit = structs.replace(audit, known_share=min(rows.known.count / max(batch.rows, 1), 1.0))
        return replace(event, outcome=audit.outcome), audit

    def _is_empty_holdback(self, rows: Outcomes, place: Place) -> bool:
        """Tell whether no flagged row was drawn, just after a batch that was a fair sample."""
        if rows.chances is None or len(self.holdout.classes) > 2:
            return False
        is_flagged = rows.predictions.predicted == self.holdout.measurement.positive
        is_empty = not (is_flagged & rows.is_known).any() and (rows.chances[rows.is_known] == 1).all()
        before = [each for each in self._feed.batches if each.place < place][-1:]
        return bool(is_empty and any(each.rows and each.skew for each in before))

    def _partial(self, rows: Outcomes, batch: BatchRecord, effect: float) -> tuple[KeptRows | None, Indices]:
        """Return a sample of the known and pending rows, unless together they are not the batch's."""
        weights = rows.stands_for(batch.rows)
        due = np.flatnonzero(weights)
        everything = Labels(rows.labels[due], rows.predictions.take(due), weights[due], len(due))
        has_pending = (everything.labels == PENDING).any()
        if has_pending and np.abs(skew_of(self.holdout, everything, batch).skew).max() > skew_limit(
            len(self.holdout.classes)
        ):
            return None, due
        size = everything.effective_rows / effect * (1 if rows.weights is None else rows.weights[due].mean())
        kept, positions = keep_partial(self.holdout, everything, size=min(size, batch.rows))
        return kept, due[positions]

    def _arrived(self, rows: Outcomes, batch: BatchRecord, place: Place) -> Arrivals:
        """Return the batch's earlier looks with this one, or else those that dated labels give."""
        before, now = self._arrivals.get(batch_key(batch.batch_id)), clock(self.now)
        origin = before.origin if before else clock(place) if place[0] >= BEFORE_ALL_TIMES else now
        bins = quartiles(self.holdout, self.holdout.scores_of(rows.predictions))
        # Rows count as they came, since a few heavy ones would drown what the others show of the delay.
        weights, now = rows.counts * (rows.stands_for(batch.rows) > 0), max(now, origin)

        def table(labels: Indices) -> Floats:
            counts = count_rows(bins, labels, weights, len(self.holdout.classes))
            counts[0, -1] += max(batch.rows - rows.counts.sum(), 0)
            return counts

        latest, looks = table(rows.labels), {}
        before = before.spread_like(latest) if before and self.is_inherited else before
        if rows.known_after is not None:
            dates = np.nan_to_num(rows.known_after, nan=now - origin)
            last = min(dates[rows.labels != PENDING].max(initial=0), now - origin)
            for age in np.unique(np.linspace(0, max(last, 0), _DATED_LOOKS)):
                looks[origin + age] = table(np.where(dates <= age, rows.labels, PENDING))
        elif before:
            looks = {
                time: counts for time, counts in zip(before.times, before.counts, strict=True) if time < now
            }
            # Other batches' labels came in between, and this one's did not.
            looks |= {
                time: before.counts[-1] for time in self._feed.news[-1:] if before.times[-1] < time < now
            }
        looks[now] = latest
        times, counts = np.array(list(looks)), np.array(list(looks.values()))
        differs = np.abs(np.diff(counts, axis=0)).max(axis=(1, 2), initial=0) > 0
        is_needed = np.append(True, differs) | np.append(differs, True)
        news = before.news if before else ()
        is_new = before is None or np.abs(before.counts[-1] - latest)[:, :-1].sum(axis=0).max() > 1e-6
        settled, delays = before.settled if before else None, self._feed.delays
        is_outcome = np.arange(len(self.holdout.classes)) != (delays.silent if delays else None)
        return Arrivals(
            origin=origin,
            times=times[is_needed],
            counts=counts[is_needed],
            news=(*news[:1], now) if is_new and latest[:, :-1][:, is_outcome].any() else news,
            default=_default_of(rows, before, latest),
            settled=None if not rows.is_settled else now - origin if settled is None else settled,
        )


def _default_of(rows: Outcomes, before: Arrivals | None, latest: Floats) -> int | None:
    """Return the class that stands for silence, if it is stated or dated labels give it away.

    Their counts are rebuilt from the dates on every run, and would hide that a label had been another.
    """
    if rows.default is not None or rows.known_after is None:
        return rows.default
    undated = np.unique(rows.labels[np.isnan(rows.known_after) & (rows.labels != PENDING)])
    if len(undated) == 1:
        return int(undated[0])
    if before is None:
        return None
    turned = turned_from((latest - before.counts[-1]).sum(axis=0))
    return before.default if turned is None else turned


def stand_in(
    holdout: Holdout, rows: Outcomes, policy: Policy, *, batch_id: str, batch_time: datetime | None
) -> BatchRecord:
    """Return the record of a batch that was never assessed under this base, from the rows that are given."""
    weights = rows.stands_for(rows.counts.sum())
    # Rows that could get no label are given only where the whole batch is.
    weights = weights if weights.all() else rows.counts
    # The estimators take unweighted rows: here as many as the weighted ones are worth, spread evenly.
    order = np.argsort(rows.predictions.scores_or_one_hot()[:, -1], kind="stable")
    worth = round(Labels(rows.labels, rows.predictions, weights, len(weights)).effective_rows)
    ends = np.cumsum(weights[order]) / weights.sum()
    even = rows.predictions.take(order[np.searchsorted(ends, (np.arange(worth) + 0.5) / worth)])
    estimate = try_estimate(holdout, summarize(even), policy)
    moments = measure_moments(rows.predictions, weights / weights.mean())
    record = BatchRecord(
        batch_id,
        batch_time,
        Verdict.INCONCLUSIVE,
        Action.KEEP,
        round(weights.sum()),
        has_scores=moments.has_scores,
        mean=tuple(moments.mean.tolist()),
        variance=tuple(moments.covariance.diagonal().tolist()),
    )
    if estimate is None:
        return record
    figures = (estimate.prevalence, estimate.prevalence_low, estimate.prevalence_high)
    prevalence, low, high = (tuple(shares.tolist()) for shares in figures)
    return replace(record, prevalence=prevalence, low=low, high=high)
