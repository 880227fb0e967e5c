"""Builds the one view of a gate: its batches and labels update its snapshot, and that gives its status."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from heapq import nlargest
from itertools import pairwise

from msgspec import structs

from airflow_labelshift.decision import causes
from airflow_labelshift.gate.assessment import Assessment
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.gate.snapshot import (
    REASON_LENGTH,
    Call,
    Challenger,
    Contradiction,
    Estimate,
    FailedRun,
    LatestBatch,
    Measured,
    Snapshot,
)
from airflow_labelshift.report.documents import Documents, Failure
from airflow_labelshift.report.formats import batch_name, is_reliable, moment, percent, plain
from airflow_labelshift.report.headline import compared_cautions, headline, lasting_reason, measured_caution
from airflow_labelshift.report.mix import Mix, mix_of
from airflow_labelshift.report.needs import ANY_TASK, Commands, Need, task_for
from airflow_labelshift.report.status import GateStatus, Top
from airflow_labelshift.report.tables import arriving_sentence, moved_names

_TREND_BATCHES, _KEPT_CLASSES, _KEPT_SEGMENTS = 14, 10, 5
# A gate is silent after this many times the longest recent gap between its batches, so that one late run
# is not. Runs that a person starts can be seconds apart, and after a single batch a month may be usual.
_MISSED = 2
_LEAST_SILENCE, _UNKNOWN_SILENCE = timedelta(hours=6), timedelta(days=32)
# It quotes no projection, since every later run makes a new one.
_MISSED_SO_FAR = (
    "Its labels so far rule out the estimate from its scores, even allowing for those still to come. Review "
    "any correction made from that estimate."
)
_FROM_LATEST = set(LatestBatch.__struct_fields__) & set(GateStatus.__struct_fields__)


def after_batch(known: Snapshot, assessment: Assessment, documents: Documents, *, base: str) -> Snapshot:
    """Make the batch the gate's latest, unless it is a backfill that needs no investigation."""
    memory, decision, record, now = assessment.memory, documents.verdict, assessment.record, datetime.now(UTC)
    if memory.later and not isinstance(memory.history.barrier, causes.Misdated):
        return known
    if known.latest and known.latest.base not in ("", base):
        known = structs.replace(known, call=None, contradiction=None)
    # A call lasts while its cause is still found, also where that is told only once.
    findings = {decision.cause, "decayed" if record.decay_told else None, record.labels_told}
    call = known.call if known.call and findings & set(known.call.causes) else None
    if decision.action == "investigate":
        columns = (f"column {column.name}" for column in documents.fit.columns or ())
        call = Call(
            batch_id=record.batch_id,
            since=now,
            task=task_for(documents),
            reason=plain(decision.reason, REASON_LENGTH),
            causes=(decision.cause or str(decision.verdict), *columns),
            lack_of_fit=decision.figures.get("misfit"),
        ).after(known.call)
    return structs.replace(
        known,
        latest=_latest(documents, base, known.latest),
        call=call,
        acknowledged={
            kind: each for kind, each in known.acknowledged.items() if memory.owner or kind != "not_owner"
        },
        owned_since=(known.owned_since or now) if memory.owner else None,
    )


def after_audit(
    known: Snapshot, audit: Audit, *, batch_id: str, batch_time: datetime, run_id: str, base: str
) -> Snapshot:
    """Add what a batch's labels measured, and whether they contradict the gate."""
    if audit.true_prevalence and audit.measured:
        caution = measured_caution(audit, batch_id, known.latest.metric) if known.latest else None
        measured = Measured(
            batch_id=batch_id,
            batch_time=batch_time,
            version=audit.serving_version,
            figures=audit.measured,
            caution=caution,
        )
        known = known.with_measured(measured)
    if known.latest and batch_id in known.latest.expected:  # These labels outdate that projection.
        known = structs.replace(known, latest=structs.replace(known.latest, arriving=None, expected={}))
    if known.latest and known.latest.base not in ("", base):
        return known
    said = _MISSED_SO_FAR if audit.is_expected else audit.reason
    reason = plain(f"Batch {batch_name(batch_id)}: {said}", REASON_LENGTH)
    found = Contradiction(batch_id=batch_id, since=datetime.now(UTC), run_id=run_id, reason=reason)
    return known.with_audit(audit.outcome, found, batch_time)


def after_change(known: Snapshot, record: Documents | Failure) -> Snapshot:
    """Take over what has been added to a batch's record since it was assessed: an outcome, or its labels."""
    latest = known.latest
    if latest is None or isinstance(record, Failure) or record.provenance is None:
        return known
    if record.provenance.run_id == latest.run_id:
        return structs.replace(known, latest=_latest(record, latest.base, latest))
    trend = dict(zip(latest.trend_batches, latest.trend, strict=False))
    shares = estimate_of(mix_of(record)).mix
    if record.provenance.batch_id not in trend or latest.followed not in shares:
        return known
    trend[record.provenance.batch_id] = shares[latest.followed]
    return structs.replace(known, latest=structs.replace(latest, trend=tuple(trend.values())))


def estimate_of(mix: Mix) -> Estimate:
    largest = nlargest(_KEPT_CLASSES, mix.rows, key=lambda row: (row is mix.followed[0], row.share or 0))
    shares = {row.name: row.share for row in mix.rows if row in largest and row.share is not None}
    return Estimate(mix.basis if shares else None, shares)


def _latest(documents: Documents, base: str, earlier: LatestBatch | None) -> LatestBatch:
    decision, known, mix = documents.verdict, documents.provenance, mix_of(documents)
    assert known is not None
    estimate, followed, target = estimate_of(mix), mix.followed[0], known.data.get("target")
    batches = documents.history.batches[-_TREND_BATCHES:]
    times = [datetime.fromisoformat(batch.batch_time).timestamp() for batch in batches if batch.batch_time]
    trend: dict[str, float | None] = {}
    for batch in batches:
        can_tell = is_reliable(batch.verdict) and mix.is_label_free and not mix.is_pooled
        shares = batch.true_prevalence or (batch.prevalence if can_tell else None)
        trend[batch.batch_id] = shares[followed.index] if shares else None
    if earlier and earlier.followed == followed.name:
        said = zip(earlier.trend_batches, earlier.trend, strict=False)
        trend |= {name: share for name, share in said if name in trend and share is not None}
    coming = documents.history.arriving.batches if documents.history.arriving else []
    expected = {each.batch_id: each.expected[followed.index] for each in coming if each.expected}
    trend |= {name: share for name, share in expected.items() if name in trend}
    trend[batches[-1].batch_id], outcome = followed.share, documents.outcome
    return LatestBatch(
        batch_id=known.batch_id,
        batch_time=datetime.fromisoformat(known.batch_time),
        run_id=known.run_id,
        verdict=str(decision.verdict),
        action=str(decision.action),
        reason=plain(lasting_reason(decision), REASON_LENGTH),
        base=base,
        version=decision.serving_version,
        metric=decision.metric,
        headline=headline(documents),
        estimate=mix.sentence,
        basis=estimate.basis,
        mix=estimate.mix,
        serving_mix={row.name: row.before for row in mix.rows if row.name in estimate.mix or row is followed},
        followed=followed.name,
        trend=tuple(trend.values()),
        trend_batches=tuple(trend),
        longest_gap=max((later - sooner for sooner, later in pairwise(times)), default=None),
        moved_segments=moved_names(documents, _KEPT_SEGMENTS),
        arriving=arriving_sentence(documents, followed),
        expected=expected,
        left_serving=outcome.version if outcome and outcome.outcome == "promoted" else known.model_version,
        cautions=compared_cautions(documents),
        data=plain(target.source, 300) if target else None,
    )


@dataclass(frozen=True, kw_only=True)
class Registry:
    """The watched model as the registry has it now: a person may have moved an alias since the last run.

    `owner` is the gate that owns the alias, and `lost` says why nothing serves. A gate on a fixed version has
    no alias, and so cannot promote.
    """

    serving: str | None
    base: str | None
    challenger: str | None = None
    owner: str | None = None
    can_promote: bool = True
    lost: str = ""


def view_of(
    gate: GateStatus,
    snapshot: Snapshot,
    registry: Registry,
    commands: Commands,
    failed: FailedRun | None = None,
) -> GateStatus:
    """Fill in a `gate` that has only its names and its last run. `failed` is that run, if it failed."""
    latest, measured, serving = snapshot.latest, snapshot.measured, registry.serving
    failed, challenger = failed or snapshot.failed, _challenger(gate, snapshot, registry)
    gate = structs.replace(gate, **{name: getattr(latest, name) for name in _FROM_LATEST if latest})
    cautions = dict(latest.cautions) if latest else {}
    if measured and measured.caution:
        cautions[str(measured.version)] = measured.caution
    gate = structs.replace(
        gate,
        headline=_headline(latest, challenger, serving),
        estimate=gate.estimate
        or "".join(
            f"Class {name} is {percent(share)}." for name, share in gate.mix.items() if name == gate.followed
        ),
        serving_mix=gate.serving_mix if latest and latest.version == serving else {},
        report_run_id=(failed or latest or gate.last_run).run_id,
        batch_run_id=latest.run_id if latest else None,
        dag_id=snapshot.dag_id,
        serving_version=serving,
        challenger_version=challenger.version if challenger else None,
        measured=measured,
        caution=cautions.get(str(serving)) or cautions.get(challenger.version if challenger else ""),
        status_command=commands.to("status"),
        attention=[
            structs.replace(need, acknowledged=snapshot.acknowledgement_of(need.kind, need.episode))
            for need in _needs(gate, snapshot, registry, challenger, failed, commands)
        ],
    )
    return structs.replace(gate, needs_attention=bool(gate.open_needs))


def _headline(latest: LatestBatch | None, challenger: Challenger | None, serving: str | None) -> str:
    """Return what happened last. A move of the alias outdates the latest batch, unless that needs a look."""
    if latest is None:
        return "No batch has been assessed yet"
    if latest.action != "investigate":
        if challenger and challenger.awaits_labels:
            return f"Version {challenger.version} waits for labels"
        if serving and latest.left_serving not in (None, serving):
            return f"The alias has moved to version {serving} since the last batch"
    return latest.headline or "A batch was assessed"


def _challenger(gate: GateStatus, snapshot: Snapshot, registry: Registry) -> Challenger | None:
    version, known = registry.challenger, snapshot.challenger
    if registry.owner != gate.gate_id or version is None or version == registry.serving:
        return None
    if known and known.version == version:
        return known
    return Challenger(version=version, since=None, run_id="", reason="", awaits_labels=False)


def _needs(
    gate: GateStatus,
    snapshot: Snapshot,
    registry: Registry,
    challenger: Challenger | None,
    failed: FailedRun | None,
    commands: Commands,
) -> Iterator[Need]:
    """Yield all that the gate asks of a person, the most pressing first."""
    last, latest, ask = gate.last_run, snapshot.latest, commands.need
    if registry.serving is None:
        task = "restore it, or correct the gate's model_uri"
        yield ask("damaged", task, reason=registry.lost, episode=last.run_id)
    if failed:
        where = f"the task {plain(failed.task_id, 200)}" if failed.task_id else "its last task"
        task = f"mend what made {where} fail, and clear it in Airflow"
        reason = failed.error or "The task's log in Airflow says why."
        yield ask(
            "failed", task, reason=reason, episode=str(failed.at), since=failed.at, run_id=failed.run_id
        )
    if (owner := registry.owner) not in (None, gate.gate_id):
        task = f"reset this gate, if it should take the model over from the gate {plain(owner, 200)}"
        reason, verbs = (
            f"The gate {owner!r} owns the alias, so this one only reports.",
            ("reset", "acknowledge"),
        )
        yield ask("not_owner", task, *verbs, reason=reason, episode=owner, since=snapshot.owned_since)
    if call := snapshot.call:
        episode = f"{call.batch_id} {call.level}"
        yield ask("investigate", call.task or ANY_TASK, reason=call.reason, episode=episode, since=call.since)
    if challenger and not challenger.awaits_labels:
        yield _decision(challenger, registry, commands)
    if found := snapshot.contradiction:
        yield _review(found, snapshot.learnt, registry, commands)
    gap = latest and latest.longest_gap
    due = last.at + (max(timedelta(seconds=_MISSED * gap), _LEAST_SILENCE) if gap else _UNKNOWN_SILENCE)
    if datetime.now(UTC) > due:
        task, reason = "find out why its DAG no longer runs", f"The next run was due by {moment(due)}."
        yield ask("silent", task, reason=reason, episode=last.run_id, since=last.at)


def _decision(challenger: Challenger, registry: Registry, commands: Commands) -> Need:
    version = challenger.version
    task = f"promote version {version}, or decline it"
    if challenger.approval:
        task = f"approve or reject version {version} in Airflow"
    elif not registry.can_promote:
        task = f"serve version {version} and name it in model_uri, or decline it"
    known = {name: getattr(challenger, name) or None for name in ("since", "run_id", "approval")}
    verbs = *["promote"] * registry.can_promote, "decline"
    return commands.need(
        "challenger", task, *verbs, version=version, reason=challenger.reason, episode=version, **known
    )


def _review(found: Contradiction, learnt: str | None, registry: Registry, commands: Commands) -> Need:
    """The gate learns from labels by itself, so a rollback is never recommended, nor offered against them."""
    serving, verbs = registry.serving, ["acknowledge"]
    task = "check that the labels are right, and if they are, review the serving model"
    if serving and serving == learnt:
        task = f"check that the labels are right, since version {serving} rests on them"
    elif serving not in (None, registry.base) and registry.owner == commands.gate_id:
        verbs.append("roll-back")
    known = {name: getattr(found, name) for name in ("reason", "since", "run_id")}
    return commands.need("contradicted", task, *verbs, version=serving, episode=found.batch_id, **known)


def top_of(record: Documents | Failure, gate: GateStatus | None) -> Top:
    """Return the top of a run's report: the gate's own, as long as that run speaks for the gate."""
    if isinstance(record, Failure):
        run_id, own = record.run_id, Top("The run failed", [])
    else:
        run_id, decision = record.provenance.run_id if record.provenance else "", record.verdict
        title = "The run failed" if record.failure else headline(record)
        own = Top(title, [] if gate else _of_a_check(record), decision.verdict, decision.action)
    if gate is None or run_id in gate.reports:
        return gate.top if gate else own
    return Top(own.headline, [], own.verdict, own.action, gate.status_command)


def _of_a_check(documents: Documents) -> list[Need]:
    """Without a gate, nothing acts on the batch but a person."""
    action = documents.verdict.action
    if action == "retrain" and documents.outcome is None:
        return [Need("challenger", "correct the model with the weights below")]
    return [Need("investigate", task_for(documents))] * (action == "investigate")
