"""The task that asks a person before a challenger is promoted."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow_labelshift.compat import (
    Context,
    human_in_the_loop_operator,
    numbers_its_users,
    response_time_limit,
)
from airflow_labelshift.operators.base import push_links
from airflow_labelshift.operators.correct import ChallengeOperator

if TYPE_CHECKING:
    from airflow.providers.standard.operators.hitl import HITLOperator
else:
    HITLOperator = human_in_the_loop_operator()

APPROVE, REJECT = "Approve", "Reject"


class ApproveModelOperator(ChallengeOperator, HITLOperator):
    """
    Register a winning candidate as the challenger, show its figures, and record who approves or rejects it.

    Nobody is asked about a candidate that lost. Follow it with ``PromoteModelOperator(promote="approval")``.

    :param gate: The task that made the candidate; with ``candidate``, the ``ShiftBranchOperator``.
    :param holdout: The gate's holdout.
    :param candidate: The MLflow URI of a model that your own task logged, or that task.
    :param labels: The gate's late labels, on whose rows a candidate from labels is judged.
    :param renew: ``candidate`` was trained afresh, as on ``PromoteModelOperator``.
    :param trained_until: The last batch whose labels it saw.
    :param approvers: Who may answer: user names or ids, or ``{"id": ..., "name": ...}``. By default anyone.
    :param approval_timeout: How long to wait. After that the winner stays the challenger.
    :param notifiers: Who is told that a challenger waits.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    template_fields: Sequence[str] = ChallengeOperator.template_fields

    def __init__(
        self,
        *,
        approvers: Sequence[str | Mapping[str, str]] | str | None = None,
        approval_timeout: timedelta = timedelta(days=1),
        **kwargs: Any,
    ) -> None:
        people = [approvers] if isinstance(approvers, str) else approvers or []
        users = [
            {"id": person, "name": person} if isinstance(person, str) else dict(person) for person in people
        ]
        # Airflow's own class has an argument of this name too, which is no mapping.
        own = None if isinstance(kwargs.get("notifiers"), Mapping) else kwargs.pop("notifiers", None)
        super().__init__(
            **{**kwargs, **response_time_limit(approval_timeout)},
            subject="Promote the corrected model?",
            options=[APPROVE, REJECT],
            assigned_users=users or None,
        )
        self.notifiers = [own] if callable(own) else list(own or ())
        self._ids = {str(user["id"]) for user in users}
        self.approvers = approvers
        self.approval_timeout = approval_timeout

    def execute(self, context: Context) -> Any:
        from airflow_labelshift.report.messages import approval_request
        from airflow_labelshift.steps.promote import awaits_decision
        from airflow_labelshift.steps.record import publish_report
        from airflow_labelshift.steps.snapshot import note_approval

        with self.step(context) as run:
            progress = self.challenge(run, context)
            note_approval(
                run.session, run, _approval_link(context) if awaits_decision(run, progress) else None
            )
            status = publish_report(run.session, run.run_id)
            push_links(run.session, run, context, version=progress.version)
            self.tell(run, status, context, self.gate)
        if not awaits_decision(run, progress):
            self.log.info("There is nothing to decide. %s", progress.reason)
            return self.gate
        self.subject = f"Promote version {progress.version} of {run.watch.name} to {run.watch.value}?"
        self.body = approval_request(
            reason=self.gate["reason"],
            comparison=progress.comparison,
            report=self.gate["links"].get("report"),
        )
        if self._names():  # Airflow compares ids alone, and would refuse these people.
            self.assigned_users = None
        return HITLOperator.execute(self, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from msgspec.structs import asdict

        from airflow_labelshift.report.documents import Approval
        from airflow_labelshift.steps.controls import answer_approval

        if event.get("error_type") == "timeout":
            decision = Approval("expired", datetime.now(UTC).isoformat())
        else:
            answer = super().execute_complete(context, event)
            user, at = answer["responded_by_user"] or {}, answer["responded_at"].isoformat()
            if not self._may_answer(user):
                self.log.warning(
                    "%r is not among the approvers, so the question is put again.", user.get("name")
                )
                return self.execute(context)
            is_approved = answer["chosen_options"] == [APPROVE]
            decision = Approval(
                "approved" if is_approved else "rejected", at, user.get("name"), user.get("id")
            )
        with self.step(context) as run:
            progress = answer_approval(run, decision)
            push_links(run.session, run, context, version=progress.version)
        return {**self.gate, "approval": asdict(decision)}

    def _names(self) -> set[str]:
        """Return the approvers who are given by name where Airflow knows its users by number."""
        return {name for name in self._ids if not name.isdecimal()} if numbers_its_users() else set()

    def _may_answer(self, user: Mapping[str, Any]) -> bool:
        names = self._names()
        return not names or user.get("name") in names or user.get("id") in self._ids


def _approval_link(context: Context) -> str:
    """Return the address of the request, which is only a path where Airflow has no base_url."""
    try:
        return HITLOperator.generate_link_to_ui_from_context(context=context)
    except ValueError:
        return HITLOperator.generate_link_to_ui_from_context(context=context, base_url="/")
