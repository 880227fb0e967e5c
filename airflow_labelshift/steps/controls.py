"""A person's answers to a gate. Each function records an event, and returns a sentence on what it did."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from msgspec import structs

from airflow_labelshift.decision.case import WAITING, State
from airflow_labelshift.errors import ConfigurationError, TrackingError
from airflow_labelshift.gate.events import UNDOING
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.lifecycle import Status
from airflow_labelshift.gate.snapshot import Acknowledgement
from airflow_labelshift.reasons import Reason, because
from airflow_labelshift.report.documents import Approval, Progress
from airflow_labelshift.report.formats import in_words
from airflow_labelshift.report.needs import TITLES, Commands
from airflow_labelshift.report.status import GateStatus
from airflow_labelshift.steps.open_run import OpenRun
from airflow_labelshift.steps.promote import conclude, record_decision
from airflow_labelshift.steps.record import publish_report, refresh_reports
from airflow_labelshift.steps.snapshot import change, note_approval, note_challenger
from airflow_labelshift.steps.status import commands_for
from airflow_labelshift.tracking import registry
from airflow_labelshift.tracking.batch_run import BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.corrections import with_base
from airflow_labelshift.tracking.runs import search_runs
from airflow_labelshift.tracking.session import Session
from airflow_labelshift.tracking.snapshots import change_snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Answer:
    """Who answers which gate, and why. `options` are those that it took to name the gate."""

    session: Session
    status: GateStatus
    by: str
    note: str | None
    options: tuple[str, ...] = ()

    @property
    def commands(self) -> Commands:
        return commands_for(self.session, self.status.gate_id, *self.options)

    def because(self, code: str) -> Reason:
        return because(code, note=self.note or because("no_note"), by=self.by)


def promote(answer: Answer, *, version: str | None) -> str:
    """Make the waiting challenger serve. If `version` is given, it must be the challenger's."""
    run, gate, serving = _open_as_owner(answer)
    candidate = _challenger(answer, gate, version)
    if run.watch.kind == "version":
        how = because("fixed_version", **vars(run.watch), decline=answer.commands.to("decline"))
        raise ConfigurationError(str(how))
    if candidate.proposal.over != serving:
        _withdraw(answer, run, serving)
        raise ConfigurationError(
            f"Version {candidate.address} was compared with version {candidate.proposal.over}, but version "
            f"{serving} serves now, so it is withdrawn. If the shift lasts, the next run builds another."
        )
    candidate = gate.promote(candidate.id, answer.because("answered"), over=serving, by=answer.by)
    _record(answer, run, candidate)
    if candidate.state != State.PROMOTED:
        raise TrackingError(f"Nothing was promoted. {candidate.last and candidate.last.why}")
    return (
        f"{run.model_uri} is now version {candidate.address}. To go back to version {serving}, run "
        f"`{answer.commands.to('roll-back', '--version', candidate.address)}`."
    )


def decline(answer: Answer, *, version: str | None) -> str:
    """Decline the waiting challenger, so that it is not proposed again."""
    run, gate, serving = _open_as_owner(answer)
    candidate = _challenger(answer, gate, version)
    why = because("and_then", first=because("declined", by=answer.by), second=answer.because("answered"))
    _record(answer, run, gate.move(candidate.id, State.DECLINED, why, by=answer.by))
    return (
        f"Version {candidate.address} is declined, and will not be proposed again. Version {serving} stays."
    )


def roll_back(answer: Answer, *, version: str | None) -> str:
    """Go back to what served before. After a rollback, go on to the base, and never forward again."""
    run, gate, serving = _open_as_owner(answer)
    if version not in (None, serving):
        raise ConfigurationError(
            f"{run.model_uri} is version {serving}, and not {version}, so nothing was rolled back. "
            f"`{answer.commands.to('status')}` shows every move."
        )
    move = gate.standing.move
    if move and move.new != serving:  # A new base, which the gate has yet to meet.
        target: str | None = move.new
    elif move and move.why.code in UNDOING:
        target = run.base
    else:
        target = (move and move.old) or gate.alias.version("previous")
    if run.watch.kind == "version" or target is None or target == serving or not target.isdigit():
        raise ConfigurationError(
            f"{run.model_uri} is version {serving}, and the gate knows of no promotion that could be undone. "
            "To serve another version, move the alias in MLflow."
        )
    registry.get_version(answer.session, run.watch.name, target)
    # The gate's next run reads the events of the base that then serves.
    home = _run_under(answer, target)[0].gate
    home.roll_back(target, answer.because("undone"), by=answer.by, over=serving)
    _withdraw(answer, run, target)
    _refresh(answer)
    is_held = any(each.address == serving for each in home.standing.within(State.ROLLED_BACK))
    held = f" The gate will not promote version {serving} again." * is_held
    return f"{run.model_uri} is version {target} again.{held}"


def acknowledge(answer: Answer, *, kind: str | None) -> str:
    """Acknowledge one problem: that of this `kind`, or else the most pressing. A challenger is none."""
    status, why = answer.status, answer.because("answered")
    needs = (need for need in status.open_needs if need.kind != "challenger" and need.episode)
    if (need := next((each for each in needs if kind in (None, each.kind)), None)) is None:
        what = f"no open problem of the kind {kind!r}" if kind else "nothing"
        raise ConfigurationError(f"The gate {status.gate_id!r} has {what} to acknowledge. {status.top.todo}")
    # A gate that has never found its model has no events.
    if run := next(_pinned_runs(answer), None):
        run.gate.acknowledge([need.kind], why, by=answer.by)
    seen = {
        need.kind: Acknowledgement(episode=need.episode, by=answer.by, why=str(why), at=datetime.now(UTC))
    }
    change_snapshot(
        answer.session,
        status.experiment_id,
        status.key,
        lambda known: structs.replace(known, acknowledged={**known.acknowledged, **seen}),
    )
    _refresh(answer)
    others = "".join(f" {each.sentence}" for each in status.open_needs if each != need)
    return (
        f"Acknowledged: {TITLES[need.kind][0].lower()}. The gate asks again if that worsens, or ends and "
        f"comes back.{others}"
    )


def answer_approval(run: OpenRun, approval: Approval) -> Progress:
    """Record the answer that was given in Airflow. Raise if an earlier answer or event has made it void."""
    note_approval(run.session, run, None)
    candidate = run.gate.standing.candidates.get(run.run_id)
    if candidate and candidate.last and candidate.state not in WAITING:
        serves = candidate.state == State.PROMOTED
        if approval.decision == ("rejected" if serves else "approved"):
            undo = commands_for(run.session, run.gate_id).to("roll-back", "--version", candidate.address)
            way_out = (
                f"To undo that, run `{undo}`."
                if serves
                else "To serve it all the same, move the alias in MLflow."
            )
            raise ConfigurationError(
                f"This answer had no effect. {approval.by or 'An approver'} {approval.decision} version "
                f"{candidate.address}, but it had been {in_words(candidate.state)} by {candidate.last.by}: "
                f"{candidate.last.why} {way_out} Then clear this task, which will not ask again."
            )
    return record_decision(run, approval)


def reset(answer: Answer) -> str:
    """Forget the gate's batches and candidates. An owner gives up the alias, and any other gate takes it."""
    serving = _serving(answer)
    run, is_current = _run_under(answer, serving)
    gate = run.gate
    was_owner = gate.alias.owner() == run.gate_id
    if other := gate.other_owner:  # First, since a gate that only reports takes no note of the alias.
        gate.alias.claim(run.gate_id)
    if is_current:
        gate.notice(serving)
    gate.reset(answer.because("forgotten"), by=answer.by)
    if was_owner:
        gate.alias.claim(None)
    blank = dict.fromkeys(("call", "challenger", "contradiction", "owned_since"))
    change(answer.session, run, lambda known: structs.replace(known, **blank, acknowledged={}))
    _refresh(answer)
    taken = f" It now owns the alias, and the gate {other!r} only reports." if other else ""
    taken += " It no longer owns the alias: the next gate to register a correction will." * was_owner
    return f"The gate has forgotten its batches and its candidates. Version {serving} still serves.{taken}"


def _serving(answer: Answer) -> str:
    status = answer.status
    if status.serving_version is None:
        raise TrackingError(f"The gate {status.gate_id!r} cannot be answered. {status.attention[0].reason}")
    return status.serving_version


def _pinned_runs(answer: Answer, *clauses: str) -> Iterator[OpenRun]:
    """Yield the gate's runs that resolved their model and match `clauses`, newest first."""
    status = answer.status
    clauses = (tag_filter(Tag.GATE_KEY, status.key), f"tags.`{Tag.MODEL_VERSION}` != ''", *clauses)
    for run in search_runs(answer.session, status.experiment_id, *clauses, page_size=1):
        yield OpenRun.of(answer.session, BatchRun.from_tags(run))


def _run_under(answer: Answer, version: str) -> tuple[OpenRun, bool]:
    """The gate's newest run under that version's base, and True; or else its newest run, and False."""
    newest = next(_pinned_runs(answer), None)
    if newest is None:
        raise ConfigurationError(
            f"No run of the gate {answer.status.gate_id!r} has got as far as its model. Mend its DAG first."
        )
    key = with_base(answer.session, replace(newest, model_version=version)).memory_key
    found = newest if newest.memory_key == key else None
    found = found or next(_pinned_runs(answer, tag_filter(Tag.MEMORY_KEY, key)), None)
    return found or newest, found is not None


def _open_as_owner(answer: Answer) -> tuple[OpenRun, Gate, str]:
    """Return the gate's run, the gate and the serving version. Refuse a gate that only reports."""
    if answer.status.dry_run:
        raise ConfigurationError(f"{answer.status.gate_id!r} changes no model. Name the real gate.")
    serving = _serving(answer)
    run, is_current = _run_under(answer, serving)
    gate = run.gate
    if owner := gate.other_owner:
        raise ConfigurationError(
            f"The gate {owner!r} owns {run.model_uri}, so this one only reports. Answer that gate, or take "
            f"the alias over with `{answer.commands.to('reset')}`."
        )
    if is_current:
        gate.notice(serving)
    return run, gate, serving


def _challenger(answer: Answer, gate: Gate, version: str | None) -> Status:
    name, address = answer.status.gate_id, gate.alias.version("challenger")
    waiting = [each for each in gate.standing.within(*WAITING) if each.address == address]
    if not waiting:
        raise ConfigurationError(
            f"The gate {name!r} has no challenger that waits. `{answer.commands.to('status')}` shows what "
            "became of the last."
        )
    if version not in (None, address):
        raise ConfigurationError(
            f"The challenger of {name!r} is version {address}, and not {version}. Read its report, and "
            f"answer with --version {address}."
        )
    return waiting[-1]


def _withdraw(answer: Answer, run: OpenRun, serving: str) -> None:
    """Withdraw the challengers that were compared with another version than `serving`."""
    for waiting in run.gate.standing.within(*WAITING):
        if (over := waiting.proposal.over) != serving:
            why = because("outdated", old=over, new=serving)
            _record(answer, run, run.gate.move(waiting.id, State.WITHDRAWN, why, by=answer.by))


def _record(answer: Answer, run: OpenRun, candidate: Status) -> None:
    """Bring the snapshot up to date, and the reports that asked for this answer."""
    session, gate = run.session, run.gate
    note_challenger(session, run, gate)
    for made in _pinned_runs(answer, tag_filter(Tag.NEW_VERSION, candidate.address)):
        if made.run_id == candidate.id:
            try:
                conclude(made, gate, made.progress(), candidate)
                publish_report(session, made.run_id)
            except (TrackingError, OSError) as error:  # That must not undo the answer.
                log.warning("A report still shows the gate as it was before this answer. %s", error)
    _refresh(answer)


def _refresh(answer: Answer) -> None:
    refresh_reports(answer.session, answer.status.experiment_id, answer.status.key)
