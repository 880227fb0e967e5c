"""Where every gate stands, read from its latest run, and the history of one gate."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import datetime
from difflib import get_close_matches
from math import isfinite
from typing import Any

from msgspec import structs

from airflow_labelshift.decision.case import State
from airflow_labelshift.decision.cutoffs import ServingCorrection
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
from airflow_labelshift.gate.snapshot import Estimate, Snapshot
from airflow_labelshift.report.formats import class_name, is_reliable
from airflow_labelshift.report.mix import POOL_FINDINGS
from airflow_labelshift.report.needs import TITLES, Commands, Need
from airflow_labelshift.report.status import Change, GateStatus, LastRun, PastRun, most_urgent_first
from airflow_labelshift.report.view import Registry, view_of
from airflow_labelshift.tracking.batch_run import DRY_RUN, Tag, class_keys, parse_model_uri
from airflow_labelshift.tracking.documents import encode
from airflow_labelshift.tracking.endpoint import is_http
from airflow_labelshift.tracking.migration import format_1_promotion
from airflow_labelshift.tracking.registry import Registered, owner_in, version_in, watched_models
from airflow_labelshift.tracking.runs import Events, failure_in, links_to, read_tag
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import (
    experiment_names,
    failed_run,
    last_active,
    latest_run,
    latest_runs,
    read_snapshot,
    recent_runs,
    runs_with_changes,
    salvaged,
)

_LISTED = 5


def read_gates(session: Session, *, experiments: Collection[str] | None = None) -> list[GateStatus]:
    """Return the status of all gates, or of those in `experiments`. A damaged one is listed as such."""
    names = {
        key: name
        for key, name in experiment_names(session).items()
        if experiments is None or name in experiments
    }
    runs = _without_replaced(latest_runs(session, list(names)))
    models = watched_models(session, {name for run in runs if (name := run.data.tags.get(Tag.MODEL_NAME))})
    ids = Counter(run.data.tags.get(Tag.GATE_ID) for run in runs)
    gates = []
    for run in runs:
        gate = _named(run, names[run.info.experiment_id])
        is_unique = ids[gate.gate_id] < 2
        options = () if is_unique else ("--experiment", gate.experiment, "--model-uri", gate.model_uri)
        gates.append(_described(session, gate, run, models.get(gate.model_name), read_snapshot, *options))
    return most_urgent_first(gates)


def read_gate(
    session: Session,
    experiment_id: str,
    key: str,
    change: Callable[[Snapshot], Snapshot] = lambda known: known,
) -> tuple[GateStatus, Snapshot]:
    """Return one gate's status as it is after `change`, and its snapshot as it is stored."""
    run = latest_run(session, experiment_id, key)
    if run is None:
        raise TrackingError("Every MLflow run of this gate was deleted. Clear the gate from its first task.")
    gate, snapshot = _named(run, ""), salvaged(run)
    model = watched_models(session, [gate.model_name]).get(gate.model_name)
    return _described(session, gate, run, model, lambda _: change(snapshot)), snapshot


def commands_for(session: Session, gate_id: str, *options: str) -> Commands:
    """Return commands that name the server, so that they run in any shell that can reach it."""
    address = session.ui_url if is_http(session.client.tracking_uri) else None
    return Commands(gate_id, (*options, *(("--tracking-uri", address) if address else ())))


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


def _without_replaced(runs: list[Any]) -> list[Any]:
    """Drop the gates whose model_uri has since been changed: a fixed version, or one that was never found."""

    def line(run: Any) -> tuple[object, ...] | None:
        stem, _, version = run.data.tags.get(Tag.MODEL_URI, "").rpartition("/")
        return (run.info.experiment_id, run.data.tags.get(Tag.GATE_ID), stem) if version.isdigit() else None

    def task(run: Any) -> tuple[object, ...]:
        # By default a gate's id ends with its model's name, and so has the same typo.
        tags = run.data.tags
        name = tags.get(Tag.GATE_ID, "").removesuffix(tags.get(Tag.MODEL_NAME, ""))
        return run.info.experiment_id, name, *tags.get(Tag.OPENED_BY, "").split()[1:]

    ordered = sorted(runs, key=last_active)
    newest, last = (
        {line(run): run.data.tags.get(Tag.DAG_RUN_ID) for run in ordered},
        {task(run): run for run in ordered},
    )
    return [
        run
        for run in runs
        if not line(run) or run.data.tags.get(Tag.DAG_RUN_ID) == newest[line(run)]
        if Tag.MODEL_VERSION in run.data.tags or last[task(run)] is run or salvaged(run).latest
    ]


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
        last_run=LastRun(info.run_id, last_active(run), info.status, tags.get(Tag.DAG_RUN_ID)),
        is_running=info.status == "RUNNING" or (info.status == "FINISHED" and Tag.VERDICT not in tags),
        report_run_id=info.run_id,
        needs_attention=False,
        attention=[],
    )


def _described(
    session: Session,
    gate: GateStatus,
    run: Any,
    model: Registered | None,
    read: Callable[[Any], Snapshot],
    *options: str,
) -> GateStatus:
    """Return the view of the gate whose latest `run` this is. If anything is damaged, it says so."""
    try:
        watch, registry = parse_model_uri(gate.model_uri), _in_registry(gate, run, model)
        commands = commands_for(session, gate.gate_id, *options)
        gate = view_of(gate, read(run), registry, commands, failed_run(run))
    except (LabelShiftError, KeyError, ValueError) as error:
        said = f"MLflow run {run.info.run_id} has a missing or damaged tag ({error})."
        reason = str(error) if isinstance(error, LabelShiftError) else said
        need = Need("damaged", "repair that, or run the gate again", reason, since=gate.last_run.at)
        return structs.replace(
            gate, attention=[need], needs_attention=not gate.dry_run, batch_run_id=run.info.run_id
        )
    links = links_to(session, gate.experiment_id, gate.report_run_id, watch, gate.serving_version)
    return structs.replace(gate, links=links, serving_correction=_numbers(run, gate.serving_version))


def _numbers(run: Any, version: str | None) -> ServingCorrection | None:
    """Return the run's copy of the serving correction, unless the alias has moved since or it is damaged."""
    with suppress(TrackingError):
        if (found := read_tag(run, Tag.SERVING, ServingCorrection)).version == version:
            return found
    return None


def _in_registry(gate: GateStatus, run: Any, model: Registered | None) -> Registry:
    watch = parse_model_uri(gate.model_uri)
    if model is None:
        return Registry(
            serving=None, base=None, lost=f"The registry has no model {watch.name!r} that you may read."
        )
    serving = version_in(model, watch, "serving")
    return Registry(
        serving=serving,
        base=run.data.tags.get(Tag.BASE_VERSION, serving),
        challenger=version_in(model, watch, "challenger"),
        owner=None if gate.dry_run else owner_in(model, watch),
        can_promote=watch.kind != "version",
        lost=f"No version of {watch.name!r} has the {watch.kind} {watch.value!r}.",
    )


def with_history(session: Session, gate: GateStatus) -> GateStatus:
    """Add the gate's recent runs, people's answers, and the moves of its alias, whichever gate made them."""
    runs = recent_runs(session, gate.experiment_id, gate.key)[::-1]
    history, own = [_row(run, gate.followed) for run in runs], alias_events(session, gate, runs)
    history = [gate.with_projection(row) for row in history]
    with suppress(ConfigurationError):
        watch = parse_model_uri(gate.model_uri)
        history = [
            structs.replace(row, links=links_to(session, gate.experiment_id, row.run_id, watch, row.version))
            for row in history
        ]
    return structs.replace(
        gate,
        history=sorted(history, key=lambda row: (row.batch_time or gate.last_run.at).timestamp()),
        moves=_moves(gate, own, runs),
        answers=list(_answers(gate, own)),
    )


def alias_events(session: Session, gate: GateStatus, runs: list[Any] | None = None) -> list[Event]:
    """Return the events of the gate's alias, oldest first. `runs` are its recent ones, in that order."""
    runs = recent_runs(session, gate.experiment_id, gate.key)[::-1] if runs is None else runs
    found, alias = dict[bytes, Event](), None
    model_key = next(filter(None, (run.data.tags.get(Tag.MODEL_KEY) for run in reversed(runs))), None)
    for run in (*runs_with_changes(session, gate.experiment_id, gate.key, model_key), *runs[-1:]):
        with suppress(TrackingError):  # Its row in the history says so.
            found |= {encode(event): event for event in read_tag(run, Tag.EVENTS, Events).events}
    with suppress(ConfigurationError):
        alias = parse_model_uri(gate.model_uri).handle
    return sorted(
        (event for event in found.values() if event.alias == alias),
        key=lambda event: (event.at.timestamp() if event.at else 0, event.sequence),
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
        dag_run_id=tags.get(Tag.DAG_RUN_ID),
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
        best = read_tag(run, Tag.ESTIMATE, Estimate) if Tag.ESTIMATE in tags else None
    except TrackingError as error:
        return structs.replace(row, problem=str(error))
    row = next((_with_shares(row, run, each, followed) for each in events if isinstance(each, Assessed)), row)
    if best:
        return structs.replace(row, best_share=best.mix.get(followed or ""), basis=best.basis)
    # The run is from before its best estimate was stored.
    has_labels = row.true_share is not None
    return structs.replace(
        row,
        best_share=row.true_share if has_labels else row.share,
        basis="labels" if has_labels else "scores",
    )


def _with_shares(row: PastRun, run: Any, event: Assessed, followed: str | None) -> PastRun:
    names, record = [class_name(label) for label in event.classes], event.record
    if followed not in names:
        return row
    at = names.index(followed)
    can_tell = is_reliable(record.verdict) and record.finding not in POOL_FINDINGS
    share, low, high = (
        each[at] if each and can_tell else None for each in (record.prevalence, record.low, record.high)
    )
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
        why = "No gate has run since, and MLflow does not record who moves an alias or when."
        known.append(_move(None, known[-1].new, gate.serving_version, OUTSIDER, why))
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
            kinds = [TITLES[kind][0].lower() for kind in getattr(event, "needs", ()) if kind in TITLES]
            what = "Reset" if isinstance(event, Reset) else f"Acknowledged: {', '.join(kinds)}"
            yield Change(at=event.at, what=what, by=event.by, why=str(event.why))
