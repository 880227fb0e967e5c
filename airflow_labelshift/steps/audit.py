"""The work on a batch that has been assessed: ask for its labels, and check the estimate against them."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import time
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import NDArray

from airflow_labelshift.correction.holdout_checks import hash_rows
from airflow_labelshift.data import Readable
from airflow_labelshift.data.batch_rows import BatchRows
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.writing import Destination
from airflow_labelshift.decision.batch_ids import as_instant, batch_key, id_text
from airflow_labelshift.decision.case import Labelled
from airflow_labelshift.decision.judge import served
from airflow_labelshift.decision.labels import MIN_LABELS
from airflow_labelshift.errors import DataError, TrackingError
from airflow_labelshift.gate.audit import Audit, require_no_more_rows
from airflow_labelshift.gate.intake import Intake, stand_in
from airflow_labelshift.models.scorer import Scorer
from airflow_labelshift.policy import AuditOutcome
from airflow_labelshift.reasons import because
from airflow_labelshift.report.documents import Weights
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.stats.labelled import Outcomes
from airflow_labelshift.stats.predictions import Predictions
from airflow_labelshift.steps.label_batches import Entry, entry_of, latest_place
from airflow_labelshift.steps.loading import load, scorer_for
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.predictors import (
    features_of,
    logged_predictions,
    on_rows,
    select_inputs,
    with_row_columns,
)
from airflow_labelshift.steps.record import publish_report
from airflow_labelshift.steps.request import LabelRequest, Order, request_labels
from airflow_labelshift.steps.scoring import score_frame
from airflow_labelshift.steps.snapshot import note_audit
from airflow_labelshift.tracking import runs
from airflow_labelshift.tracking.batch_run import DRY_RUN, BatchRun, Tag, class_keys, digest, tag_filter
from airflow_labelshift.tracking.corrections import read_correction
from airflow_labelshift.tracking.holdouts import latest_holdout, load_holdout
from airflow_labelshift.tracking.label_book import StoredScores, write_audited
from airflow_labelshift.tracking.recovery import RecordFile
from airflow_labelshift.tracking.session import Session, if_exists

log = logging.getLogger(__name__)

# A batch's labelled rows are all scored up to these bounds. Past them, sampling error is under half a point.
_MOST_ROWS, _MOST_CELLS = 50_000, 2_500_000
# The share by which a batch may have grown since it was assessed, through rows that came late.
LATE_ROWS = 0.2


def find_batch(session: Session, *, experiment: str, batch_id: str, gate_id: str | None) -> OpenRun:
    """Return the run that assessed a batch. `gate_id` is needed only where several gates did."""
    experiment_id = runs.require_experiment(session, experiment)
    found = [
        run
        for spelling in _spellings(batch_id)
        for run in runs.search_runs(session, experiment_id, tag_filter(Tag.BATCH_KEY, digest(spelling)))
        if Tag.VERDICT in run.data.tags and gate_id in (None, run.data.tags[Tag.GATE_ID])
    ]
    found = [run for run in found if not run.data.tags[Tag.GATE_ID].endswith(DRY_RUN)] or found
    # One gate may have assessed the batch under two spellings. The first one wins.
    found = list({run.data.tags[Tag.GATE_KEY]: run for run in reversed(found)}.values())
    if len(found) > 1:
        gates = ", ".join(sorted(repr(run.data.tags[Tag.GATE_ID]) for run in found))
        raise TrackingError(f"Several gates assessed batch {batch_id!r}: {gates}. Pick one with gate_id.")
    if not found:
        newest = next(
            runs.search_runs(session, experiment_id, f"tags.`{Tag.VERDICT}` != ''", page_size=1), None
        )
        hint = (
            newest and f"batch {newest.data.tags[Tag.BATCH_ID]!r} of gate {newest.data.tags[Tag.GATE_ID]!r}"
        )
        raise TrackingError(
            f"No gate{f' {gate_id!r}' if gate_id else ''} has assessed batch {batch_id!r} in the experiment "
            f"{experiment!r}. Spell batch_id and gate_id as the gate does. "
            f"The newest there is {hint or 'none'}."
        )
    return OpenRun.of(session, BatchRun.from_tags(found[0]))


def _spellings(batch_id: str) -> list[str]:
    """Return the ids under which a gate may have recorded this batch, the given one first."""
    instant = as_instant(batch_id)
    days = [f"{instant:%Y-%m-%d}", f"{instant:%Y%m%d}"] if instant and instant.time() == time() else []
    plain = [batch_id, id_text(batch_id), batch_key(batch_id), *days]
    return list(dict.fromkeys([*plain, *(f"{text}.0" for text in plain if text.isdigit())]))


def audit_batch(
    run: OpenRun,
    *,
    labelled: Readable,
    label: str | None,
    alpha: float,
    chance: str | None = None,
) -> dict[str, Any]:
    """Check a batch's estimate against its labels, and store them for the gate's next run.

    Return the outcome under `audit`, whether label shift `holds`, and the `reason`.
    """
    holdout = _holdout_of(run, run.read("weights", Weights))
    measurement = replace(holdout.measurement, label=label or holdout.measurement.label)
    holdout = run.under_source(replace(holdout, measurement=measurement))
    late = LateSource(labelled, chance=chance)
    intake = Intake(holdout, run.policy, run.store.labelled(), latest_place(run), alpha)
    with ExitStack() as stack:
        auditor = Auditor(run, late, intake, stack)
        frames = late.read_all(auditor.selection, measurement, {"": ""}, limit=row_limit(holdout))
        if not frames or not frames[""].count:
            reason = str(because("too_few_labels", rows=0, least=MIN_LABELS))
            return {"audit": str(AuditOutcome.INCONCLUSIVE), "holds": False, "reason": reason}
        event, audit = auditor.learn(entry_of(run, is_audited=True), frames[""], is_whole_batch=True)
    write_audited(run.session, run, event)
    return {"audit": str(audit.outcome), "holds": audit.holds, "reason": audit.reason}


def _holdout_of(run: OpenRun, weights: Weights) -> Holdout:
    """Load the run's holdout. Format 1 kept it in an earlier run: if that is gone, use the gate's latest."""
    try:
        return load_holdout(run.session, run.run_id)[0]
    except TrackingError:
        holdout, _ = latest_holdout(run.session, run) or (None, None)
        if holdout is None or holdout.classes != weights.classes:
            raise
        return holdout


def request_for_run(
    run: OpenRun,
    *,
    target: Readable,
    destination: Destination,
    rows: int,
    batch_column: str,
) -> LabelRequest:
    """Write `rows` rows of the batch that `run` assessed to `destination`, for a person to label."""
    holdout, file = load_holdout(run.session, run.run_id)
    batch = run.read("record", RecordFile).record
    mix = run.read("weights", Weights)
    order = Order(
        destination=destination, rows=rows, batch_id=run.batch_id, batch_column=batch_column, label=file.label
    )
    with scorer_for(run, target) as base:
        request = request_labels(target, base, order, holdout=holdout, batch=batch, mix=mix)
    log.info("%s", request.reason)
    return request


def row_limit(holdout: Holdout) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // len(holdout.classes))


def select_labelled(late: LateSource, model: Scorer | None, holdout: Holdout) -> Selection:
    measurement = holdout.measurement
    own = late.own_columns(measurement.label)
    ignored = [measurement.entity, measurement.label, f"original_{measurement.label}"]
    selection = select_inputs(late.readable, model, needed=list(own), ignored=ignored)
    selection = with_row_columns(selection, model, measurement, optional=[measurement.segment])
    inputs = (model and model.columns) or ()
    types = {**selection.types, **{name: kind for name, kind in own.items() if name not in inputs}}
    return replace(selection, types=types, complete=())


@dataclass
class Auditor:
    """Scores labelled batches for `run`, whose holdout the `intake` has, and records their audits."""

    run: OpenRun
    late: LateSource
    intake: Intake
    stack: ExitStack

    def __post_init__(self) -> None:
        self.session, self.holdout = self.run.session, self.intake.holdout
        self._base = self.stack.enter_context(scorer_for(self.run, self.late.readable))
        self.selection = select_labelled(self.late, self._base, self.holdout)
        self._other: tuple[str, Scorer] | None = None
        self._unload = self.stack.enter_context(ExitStack())

    def learn(
        self, entry: Entry, found: BatchRows, *, is_whole_batch: bool = False
    ) -> tuple[Labelled, Audit]:
        """Score and audit one batch's rows, and return the event to store and the audit.

        `is_whole_batch` refuses more labels than the batch had rows. A gate's source may have late ones.
        """
        own, frame = OpenRun.of(self.session, entry.run) if entry.run else None, found.features
        file = own and own.read("record", RecordFile)
        inputs = (self._base and self._base.columns) or ()
        aside = [name for name in self.late.own_columns(self.holdout.measurement.label) if name not in inputs]
        hashes = hash_rows(frame.drop(columns=aside))
        if not is_whole_batch and not self.late.outcomes:
            self._refuse_repeats(entry, found, hashes, file.record.rows if file else None)
        scores = StoredScores(self.session, own, hashes, is_stored=entry.is_audited)
        rows = self._outcomes(entry, found, self._score(frame, self.run.base_uri, scores))
        event = audit = None
        is_ours = own is not None and own.memory_key == self.run.memory_key
        # A batch that an earlier base assessed is audited as it was assessed.
        if own and file and (is_ours or self._can_score(own.base_uri)):
            holdout = self.holdout if is_ours else load_holdout(self.session, own.run_id)[0]
            if holdout.classes == self.holdout.classes and len(file.record.mean) == len(holdout.classes):
                assessed = (
                    rows if is_ours else replace(rows, predictions=self._score(frame, own.base_uri, scores))
                )
                if is_whole_batch:
                    require_no_more_rows(assessed.known, file.record)
                as_served, version = self._as_served(
                    own, file.serving_version, assessed.predictions, frame, scores
                )
                intake = self.intake if is_ours else replace(self.intake, holdout=holdout)
                event, audit = intake.take_in(assessed, file.record, place=entry.place, served=as_served)
                audit = structs.replace(audit, source=self.late.description, serving_version=version)
                scores.save()
                _record(own, audit)
        if event is None or audit is None or not is_ours:
            record = stand_in(
                self.holdout, rows, self.intake.policy, batch_id=entry.batch_id, batch_time=entry.time
            )
            event, of_history = self.intake.take_in(
                rows, record, place=entry.place, is_assessed=audit is not None
            )
            if audit and audit.outcome == AuditOutcome.UNREPRESENTATIVE:
                event = replace(event, outcome=audit.outcome, rows=None, partial=None)
            audit = audit or of_history
        return replace(event, spellings=entry.spellings, digest=entry.digest), audit

    def _outcomes(self, entry: Entry, found: BatchRows, predictions: Predictions) -> Outcomes:
        is_dated = entry.time is not None and (np.isfinite(found.known_at).any() or not found.count)
        return Outcomes(
            found.labels,
            predictions,
            chances=found.chances if self.late.chance else None,
            weights=found.repeats if len(found.labels) < found.rows else None,
            known_after=np.maximum(found.known_at - entry.place[0], 0)
            if self.late.known_at and is_dated
            else None,
            default=self.late.default_class(self.holdout.measurement),
            is_settled=entry.is_settled,
        )

    def _refuse_repeats(
        self, entry: Entry, frame: BatchRows, hashes: NDArray[np.uint64], batch_rows: int | None
    ) -> None:
        """Refuse two exports of one batch, which show as too many labels, or as rows that come with two."""
        pairs = pd.DataFrame({"row": hashes, "label": frame.labels}).drop_duplicates()
        distinct, disputed = pairs["row"].nunique(), pairs["row"][pairs["row"].duplicated()].nunique()
        # Rows tie by chance no more often than the holdout's scores do. Logged scores may have been rounded.
        scores = None if self.late.readable.logged else self.holdout.predictions.scores
        ties = np.unique(scores[:, -1], return_counts=True)[1] if scores is not None else np.array([np.inf])
        by_chance = (ties @ (ties - 1) + 6) * (len(hashes) / self.holdout.rows) ** 2 + 10
        if batch_rows is None:
            is_repeated = distinct < 0.6 * len(hashes) and disputed > by_chance
        else:
            most = (1 + LATE_ROWS) * batch_rows
            is_repeated = frame.count > most or (frame.rows > batch_rows and disputed > by_chance)
        if is_repeated:
            expected = f"only {distinct:,} differ" if batch_rows is None else f"it had {batch_rows:,}"
            raise DataError(
                f"{self.late.description} has {frame.rows:,} rows for batch {entry.batch_id!r}, but "
                f"{expected}. Remove any older export of that batch, or rows that a join repeated. Or give "
                "LateLabels id= and rows=, and the latest outcome of each id counts."
            )

    def _as_served(
        self, own: BatchRun, version: str, base: Predictions, frame: pd.DataFrame, scores: StoredScores
    ) -> tuple[Predictions, str]:
        """The rows under the version that served. Without features or without it, under its weights."""
        uri = f"models:/{self.run.watch.name}/{version}"
        if version == own.base:
            return base, version
        if self._can_score(uri):
            return self._score(frame, uri, scores), version
        if (correction := read_correction(self.session, own, version)) is None:
            return base, own.base
        transform = correction.under(self.holdout).transform
        return served(self.holdout, transform, base), version

    def _can_score(self, uri: str) -> bool:
        name, _, version = uri.removeprefix("models:/").rpartition("/")
        if self._base is None or not version.isdigit():
            return False
        return if_exists(self.session.client.get_model_version, name, version) is not None

    def _score(self, frame: pd.DataFrame, uri: str, scores: StoredScores) -> Predictions:
        measurement, logged = self.holdout.measurement, self.late.readable.logged
        if logged is not None:
            return logged_predictions(frame, logged, measurement)
        predictions = scores.of(uri, lambda rows: self._predict(uri, frame.iloc[rows]))
        return on_rows(predictions, frame, measurement)

    def _predict(self, uri: str, frame: Any) -> Predictions:
        if uri != self.run.base_uri and (self._other is None or self._other[0] != uri):
            self._unload.close()  # Batches come in order, and so do the versions that served them.
            self._other = uri, self._unload.enter_context(load(self.run, uri))
        model = self._other[1] if self._other and uri != self.run.base_uri else self._base
        assert model is not None
        model.zones = self._base.zones if self._base else {}
        return score_frame(model, features_of(frame, model, self.selection), self.holdout.measurement)


def _record(run: OpenRun, audit: Audit) -> None:
    """Write the audit to the batch's own run, under the batch's date."""
    metrics = {f"audit/{name}": value for name, value in audit.figures.items()}
    metrics |= {f"measured_{name}": value for name, value in audit.measured.items()}
    for key, share in zip(class_keys(audit.classes), audit.true_prevalence or (), strict=False):
        metrics[f"audit/prevalence/{key}"] = share
    run.write(audit=audit)
    run.log(
        metrics=runs.replacing(run.session, run.run_id, metrics, of_audit=True),
        tags={Tag.AUDIT: audit.outcome},
    )
    note_audit(run.session, run, audit)
    publish_report(run.session, run.run_id)
    log.info("Batch %s, %s: %s", run.batch_id, audit.outcome, audit.reason)
