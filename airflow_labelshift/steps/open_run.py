"""A batch's run as a step works on it: its gate, its files, and how far its candidate has come."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cache, cached_property, partial
from typing import Any, Self, TypeVar

from msgspec import Struct, structs

from airflow_labelshift.correction.build import Build
from airflow_labelshift.decision.case import BatchRecord
from airflow_labelshift.decision.proposers import Candidate
from airflow_labelshift.decision.renewal import RenewedBase, as_renewed
from airflow_labelshift.errors import TrackingError
from airflow_labelshift.gate.gate import Gate
from airflow_labelshift.gate.memory import Viewpoint
from airflow_labelshift.policy import Action, Policy, Verdict
from airflow_labelshift.report.documents import Progress, Provenance
from airflow_labelshift.stats.holdout import Holdout
from airflow_labelshift.tracking import runs
from airflow_labelshift.tracking.batch_run import BATCH_TIMESTAMP, BatchRun, Tag, tag_filter
from airflow_labelshift.tracking.corrections import read_correction, read_renewal, with_base
from airflow_labelshift.tracking.documents import from_values, read_document, write_documents
from airflow_labelshift.tracking.event_store import MlflowStore
from airflow_labelshift.tracking.holdouts import load_holdout
from airflow_labelshift.tracking.migration import migrated_plan
from airflow_labelshift.tracking.recovery import earlier_source, recover
from airflow_labelshift.tracking.registry import DryAlias, RegistryAlias
from airflow_labelshift.tracking.session import Session

T = TypeVar("T")

# A new base starts afresh, but not with a backfill. The next batch comes this soon even once a month,
# while one with a mistyped year is further off.
_SOON = timedelta(days=32)


class Plan(Struct, frozen=True, kw_only=True):
    """`anchor.json`: the candidate that a batch asks for.

    `training` are the batches that a renewal trains on, as the source of labels spells them. `segment` is the
    column of the batch's segments, if it has any.
    """

    candidate: Candidate
    training: tuple[str, ...] = ()
    segment: str | None = None


@dataclass(frozen=True, kw_only=True)
class OpenRun(BatchRun):
    """A run with the session of one task. Its properties are read once, and its methods read each time."""

    session: Session = field(repr=False, compare=False)

    @classmethod
    def of(cls, session: Session, run: BatchRun) -> Self:
        """Open a run. One that format 1 began gets what is pinned nowadays."""
        if run.base_id is None:
            pinned, run = run.base_version, replace(with_base(session, run), first_name=run.watch.name)
            if run.base != pinned:
                raise TrackingError(
                    f"This run took version {pinned} of {run.watch.name!r} for a base, but it is a "
                    f"correction of {run.base_uri}. Clear the gate from its first task."
                )
        return cls.from_xcom({**run.to_xcom(), "session": session})

    @cached_property
    def store(self) -> MlflowStore:
        return MlflowStore(self.session, self)

    @cached_property
    def gate(self) -> Gate:
        gate = Gate(
            gate_id=self.gate_id,
            base=self.base,
            alias=(DryAlias if self.is_dry else RegistryAlias)(self.session, self.watch),
            store=self.store,
            correction_of=cache(partial(read_correction, self.session, self)),
        )
        is_blank = gate.standing.move is None and not self.is_dry
        if is_blank and not gate.other_owner and (events := recover(self.session, self)):
            gate.append(*events)
        return gate

    @cached_property
    def renewal(self) -> RenewedBase | None:
        """How the base came about, if it is a renewal."""
        return read_renewal(self.session, self)

    @cached_property
    def holdout(self) -> Holdout:
        """The stored holdout, under the base's own source mix."""
        return self.under_source(load_holdout(self.session, self.run_id)[0])

    @cached_property
    def policy(self) -> Policy:
        """The policy that the batch was assessed under."""
        return self.provenance().policy

    def under_source(self, holdout: Holdout, *, fix: bool = False) -> Holdout:
        earlier = partial(earlier_source, self.session, self)
        return self.gate.with_source(as_renewed(holdout, self.renewal), earlier=earlier, fix=fix)

    def viewpoint(self, policy: Policy) -> Viewpoint:
        start, end = (f"{time.timestamp():.6f}" for time in (self.time, self.time + _SOON))
        clauses = (
            tag_filter(Tag.GATE_KEY, self.gate_key),
            f"metrics.{BATCH_TIMESTAMP} > {start}",
            f"metrics.{BATCH_TIMESTAMP} <= {end}",
        )
        successors = (
            BatchRecord(
                tags[Tag.BATCH_ID],
                datetime.fromisoformat(tags[Tag.BATCH_TIME]),
                Verdict(tags[Tag.VERDICT]),
                Action(tags[Tag.ACTION]),
                0,
            )
            for later in runs.search_runs(self.session, self.experiment_id, *clauses, page_size=1)
            if Tag.VERDICT in (tags := later.data.tags) and tags[Tag.RUN_KEY] != self.run_key
            if not runs.is_ahead_of_schedule(self.session, later, self.run_id)
        )
        return Viewpoint(
            self.batch_id, self.time, self.model_version, policy.remembered, next(successors, None)
        )

    def read(self, name: str, kind: type[T]) -> T:
        return read_document(self.session, self.run_id, name, kind)

    def write(self, **documents: Any) -> None:
        write_documents(self.session, self.run_id, **documents)

    def log(self, **values: Any) -> None:
        """Log `metrics` and `tags`."""
        runs.log_values(self.session, self.run_id, **values)

    def is_sealed(self) -> bool:
        return runs.is_sealed(runs.get_run(self.session, self.run_id))

    def provenance(self) -> Provenance:
        return self.read("provenance", Provenance)

    def plan(self) -> Plan:
        plan = self.read("anchor", dict)
        if "candidate" not in plan:
            plan = migrated_plan(plan, self.read("weights", dict), min_gain=self.policy.min_gain)
        return from_values(plan, Plan)

    def progress(self) -> Progress:
        return self.read("outcome", Progress)

    def note_progress(self, progress: Progress, **changes: Any) -> Progress:
        progress = structs.replace(progress, **changes)
        self.write(outcome=progress)
        tags = {Tag.OUTCOME: progress.outcome, Tag.NEW_VERSION: progress.version}
        self.log(tags={tag: value for tag, value in tags.items() if value is not None})
        return progress

    def restart(self, uri: str, build: Build) -> Progress:
        """Make this the run's candidate, and forget what became of any earlier one."""
        runs.forget_outcome(self.session, self.run_id)
        blank = Progress(challenger_before=self.progress().challenger_before)
        return self.note_progress(blank, candidate_uri=uri, build=build)
