"""Where every gate stands, read from its latest run, and the history of one gate."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from math import isfinite
from typing import Any

from msgspec import structs

from airflow_labelshift.decision.case import State
from airflow_labelshift.errors import ConfigurationError, LabelShiftError, TrackingError
from airflow_labelshift.gate.events import (
    OUTSIDER,
    Acknowledged,
    AliasMoved,
    Assessed,
    CandidateMoved,
    Event,
    Reset,
)
from airflow_labelshift.gate.snapshot import Challenger, Snapshot
from airflow_labelshift.report.formats import class_name, moment
from airflow_labelshift.report.needs import Commands, Need, mend_run, standing_needs
from airflow_labelshift.report.status import Change, GateStatus, LastRun, PastRun, most_urgent_first
from airflow_labelshift.tracking.batch_run import DRY_RUN, Tag, Watch, class_keys, parse_model_uri
from airflow_labelshift.tracking.documents import encode
from airflow_labelshift.tracking.migration import format_1_promotion
from airflow_labelshift.tracking.registry import owner_in, version_in, watched_models
from airflow_labelshift.tracking.runs import Events, failure_in, links_to, read_tag
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import (
    experiment_names,
    failed_run,
    last_active,
    latest_runs,
    read_snapshot,
    recent_runs,
    runs_with_changes,
)

# A gate is silent after this many times the longest recent gap between its batches, so that one late run
# is not. Runs that a person starts can be seconds apart, and after a single batch a month may be usual.
_MISSED = 2
_LEAST_SILENCE, _UNKNOWN_SILENCE = timedelta(hours=6), timedelta(days=32)
_LISTED = 5
_FROM_LATEST = (
    "arriving",
    "batch_id",
    "batch_time",
    "verdict",
    "action",
    "reason",
    "mix",
    "followed",
    "trend",
    "metric",
    "moved_segments",
)


def read_gates(session: Session, *, experiments: Collection[str] | None = None) -> list[GateStatus]:
    """Return the status of all gates, or of those in `experiments`. A damaged one is listed as such."""
    names = {
        key: name
        for key, name in experiment_names(session).items()
        if experiments is None or name in experiments
    }
    runs = _without_outgrown(latest_runs(session, list(names)))
    models = watched_models(session, {name for run in runs if (name := run.data.tags.get(Tag.MODEL_NAME))})
    ids = Counter(run.data.tags.get(Tag.GATE_ID) for run in runs)
    gates = []
    for run in runs:
        gate = _named(run, names[run.info.experiment_id])
        is_unique = ids[gate.gate_id] < 2
        options = () if is_unique else ("--experiment", gate.experiment, "--model-uri", gate.model_uri)
        try:
            gate = _described(
                session, gate, run, models.get(gate.model_name), Commands(gate.gate_id, options)
            )
        except (LabelShiftError, KeyError, ValueError) as error:
            said = f"MLflow run {run.info.run_id} has a missing or damaged tag ({error})."
            reason = str(error) if isinstance(error, LabelShiftError) else said
            need = Need(
                kind="damaged",
                task="repair that, or run the gate again",
                reason=reason,
                since=gate.last_run.at,
            )
            gate = structs.replace(gate, attention=[need])
        gates.append(structs.replace(gate, needs_attention=bool(gate.open_needs) and not gate.dry_run))
    return most_urgent_first(gates)


def gates_named(gates: list[GateStatus], name: str) -> list[GateStatus]:
    """Return the gates whose id is `name`, or else those of the model `name`."""
    found = [gate for gate in gates if gate.gate_id == name]
    found = found or [gate for gate in gates if gate.model_name == name and not gate.dry_run]
    if found:
        return found
    known = sorted({gate.gate_id for gate in gates})
    listed = ", ".join(map(repr, get_close_matches(name, known, _LISTED, cutoff=0)))
    hint = (
        f"The nearest are {listed}." if known else "There is none: check MLFLOW_TRACKING_URI and the options."
    )
    raise ConfigurationError(f"No gate has the id or the model {name!r}. {hint}")


def _without_outgrown(runs: list[Any]) -> list[Any]:
    """Drop the runs of a gate on a fixed version whose model_uri has since moved on to another version."""

    def line(run: Any) -> tuple[object, ...] | None:
        stem, _, version = run.data.tags.get(Tag.MODEL_URI, "").rpartition("/")
        return (run.info.experiment_id, run.data.tags.get(Tag.GATE_ID), stem) if version.isdigit() else None

    newest = {line(run): run.data.tags.get(Tag.DAG_RUN_ID) for run in sorted(runs, key=last_active)}
    return [run for run in runs if not line(run) or run.data.tags.get(Tag.DAG_RUN_ID) == newest[line(run)]]


def _named(run: Any, experiment: str) -> GateStatus:
    tags, info = run.data.tags, run.info
    gate_id = tags.get(Tag.GATE_ID, f"run {info.run_id}")
    return GateStatus(
        gate_id=gate_id,
        model_name=tags.get(Tag.MODEL_NAME, ""),
        model_uri=tags.get(Tag.MODEL_URI, ""),
        experiment=experiment,
        experiment_id=info.experiment_id,
        key=tags.get(Tag.LATEST) or tags[Tag.GATE_KEY],
        dry_run=gate_id.endswith(DRY_RUN),
        dag_id=tags.get(Tag.DAG_ID),
        last_run=LastRun(info.run_id, last_active(run), info.status),
        report_run_id=info.run_id,
        needs_attention=False,
        attention=[],
    )


def _described(session: Session, gate: GateStatus, run: Any, model: Any, commands: Commands) -> GateStatus:
    snapshot, watch, last = read_snapshot(run), parse_model_uri(gate.model_uri), gate.last_run
    serving = version_in(model, watch, "serving") if model else None
    owner = owner_in(model, watch) if model and not gate.dry_run else None
    challenger = _challenger(snapshot, gate, model, watch) if owner == gate.gate_id else None
    needs = [] if serving else [_lost(gate, watch, commands, has_model=model is not None)]
    if failed := failed_run(run) or snapshot.failed:
        needs.append(mend_run(failed.task_id, failed.error, commands, since=failed.at))
    needs += standing_needs(
        snapshot,
        commands,
        owner=None if owner == gate.gate_id else owner,
        challenger=challenger,
        can_promote=watch.kind != "version",
        correction=None if serving == run.data.tags.get(Tag.BASE_VERSION, serving) else serving,
    )
    needs += _silence(snapshot, last, commands)
    latest = snapshot.latest
    reported = failed or latest or last
    return structs.replace(
        gate,
        **{name: getattr(latest, name) for name in _FROM_LATEST if latest},
        serving_mix=latest.serving_mix if latest and latest.version == serving else {},
        report_run_id=reported.run_id,
        links=links_to(session, gate.experiment_id, reported.run_id, watch, serving),
        batch_run_id=latest.run_id if latest else None,
        dag_id=snapshot.dag_id,
        serving_version=serving,
        challenger_version=challenger.version if challenger else None,
        measured=snapshot.measured,
        attention=[
            structs.replace(need, acknowledged=snapshot.acknowledgement_of(need.kind, need.episode))
            for need in needs
        ],
    )


def _challenger(snapshot: Snapshot, gate: GateStatus, model: Any, watch: Watch) -> Challenger | None:
    """Return the challenger as the registry has it: a person may have moved an alias since the last run."""
    version, known = version_in(model, watch, "challenger"), snapshot.challenger
    if version is None or version == version_in(model, watch, "serving"):
        return None
    if known and known.version == version:
        return known
    last = gate.last_run
    return Challenger(version=version, since=last.at, run_id=last.run_id, reason="", awaits_labels=False)


def _lost(gate: GateStatus, watch: Watch, commands: Commands, *, has_model: bool) -> Need:
    reason = (
        f"No version of {watch.name!r} has the {watch.kind} {watch.value!r}."
        if has_model
        else f"The registry has no model {watch.name!r} that you may read."
    )
    return Need(
        kind="damaged",
        task="restore it, or correct the gate's model_uri",
        reason=reason,
        commands=(commands.to("acknowledge"),),
        episode=gate.last_run.run_id,
    )


def _silence(snapshot: Snapshot, last: LastRun, commands: Commands) -> list[Need]:
    gap = snapshot.latest and snapshot.latest.longest_gap
    patience = max(timedelta(seconds=_MISSED * gap), _LEAST_SILENCE) if gap else _UNKNOWN_SILENCE
    if datetime.now(UTC) - last.at <= patience:
        return []
    return [
        Need(
            kind="silent",
            task="find out why its DAG no longer runs",
            reason=f"The next run was due by {moment(last.at + patience)}.",
            commands=(commands.to("acknowledge"),),
            episode=last.run_id,
            since=last.at,
        )
    ]


def with_history(session: Session, gate: GateStatus) -> GateStatus:
    """Add the gate's recent runs, the moves of its alias and people's answers, from the runs' events."""
    runs = recent_runs(session, gate.experiment_id, gate.key)[::-1]
    history, found = [_row(run, gate.followed) for run in runs], dict[bytes, Event]()
    for run in (*runs_with_changes(session, gate.experiment_id, gate.key), *runs[-1:]):
        with suppress(TrackingError):  # Its row says so.
            found |= {encode(event): event for event in read_tag(run, Tag.EVENTS, Events).events}
    alias = None
    with suppress(ConfigurationError):
        alias = parse_model_uri(gate.model_uri).handle
    own = sorted(
        (event for event in found.values() if event.alias == alias),
        key=lambda event: (event.at.timestamp() if event.at else 0, event.sequence),
    )
    return structs.replace(
        gate,
        history=sorted(history, key=lambda row: (row.batch_time or gate.last_run.at).timestamp()),
        moves=_moves(gate, own, runs),
        answers=list(_answers(gate, own)),
    )


def _row(run: Any, followed: str | None) -> PastRun:
    tags, time, failure = run.data.tags, None, failure_in(run)
    with suppress(KeyError, ValueError):
        time = datetime.fromisoformat(tags[Tag.BATCH_TIME])
    row = PastRun(
        run_id=run.info.run_id,
        batch_id=tags.get(Tag.BATCH_ID, ""),
        batch_time=time,
        status=run.info.status,
        verdict=tags.get(Tag.VERDICT),
        action=tags.get(Tag.ACTION),
        version=tags.get(Tag.MODEL_VERSION),
        outcome=tags.get(Tag.OUTCOME),
        new_version=tags.get(Tag.NEW_VERSION),
        audit=tags.get(Tag.AUDIT),
        problem=f"Failed. {failure[1] or ''}".strip() if failure else None,
    )
    try:
        events = read_tag(run, Tag.ASSESSED, Events).events if Tag.ASSESSED in tags else []
    except TrackingError as error:
        return structs.replace(row, problem=str(error))
    return next(
        (_with_shares(row, run, each, followed) for each in events if isinstance(each, Assessed)), row
    )


def _with_shares(row: PastRun, run: Any, event: Assessed, followed: str | None) -> PastRun:
    names, record = [class_name(label) for label in event.classes], event.record
    if followed not in names:
        return row
    at = names.index(followed)
    share, low, high = (each[at] if each else None for each in (record.prevalence, record.low, record.high))
    truth = run.data.metrics.get(f"audit/prevalence/{class_keys(event.classes)[at]}")
    truth = truth if truth is not None and isfinite(truth) else None
    return structs.replace(row, share=share, low=low, high=high, true_share=truth)


def _moves(gate: GateStatus, events: list[Event], runs: list[Any]) -> list[Change]:
    moves = [
        _move(event.at, event.old, event.new, event.by, str(event.why))
        for event in events
        if isinstance(event, AliasMoved)
    ]
    recorded = {(move.old, move.new) for move in moves}
    earlier = [
        _move(last_active(run), *found[:2], f"the gate {gate.gate_id}", found[2])
        for run in runs
        if (found := format_1_promotion(run)) and found[:2] not in recorded
    ]
    known: list[Change] = []
    for move in (*earlier, *moves):
        # A move to another base is in the events of both.
        if not known or known[-1].new != move.new or move.old not in (None, known[-1].old):
            known.append(move)
    if known and gate.serving_version not in (None, known[-1].new):
        why = "The gate has not run since."
        known.append(_move(gate.last_run.at, known[-1].new, gate.serving_version, OUTSIDER, why))
    return known


def _move(at: datetime | None, old: str | None, new: str | None, by: str, why: str) -> Change:
    what = f"Moved from version {old} to {new}" if old else f"Version {new} served"
    return Change(at=at, what=what, by=by, why=why, old=old, new=new)


def _answers(gate: GateStatus, events: list[Event]) -> Iterator[Change]:
    versions: dict[str, str] = {}
    for event in events:
        if isinstance(event, CandidateMoved) and event.version:
            versions[event.candidate] = event.version
        if event.gate_id != gate.gate_id:
            continue
        if isinstance(event, CandidateMoved) and event.state == State.DECLINED:
            what = f"Declined version {versions.get(event.candidate, 'unknown')}"
            yield Change(at=event.at, what=what, by=event.by, why=str(event.why))
        elif isinstance(event, Reset | Acknowledged):
            what = "Reset" if isinstance(event, Reset) else f"Acknowledged: {', '.join(event.needs)}"
            yield Change(at=event.at, what=what, by=event.by, why=str(event.why))
