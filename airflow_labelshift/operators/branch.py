"""The task that follows the gate's action, the arms that leave the model alone, and their join."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from airflow_labelshift.compat import AirflowFailException, BaseBranchOperator, BaseOperator, Context, XComArg
from airflow_labelshift.operators.base import GateOperator, is_mapped, name_mapped_task
from airflow_labelshift.operators.correct import ChallengeOperator
from airflow_labelshift.operators.notifying import declare_asset, emit_asset
from airflow_labelshift.policy import Action

GATE_KEY = "gate"
TaskIds: TypeAlias = str | Iterable[str] | None


class ShiftBranchOperator(GateOperator, BaseBranchOperator):
    """
    Run the tasks for the gate's action, and skip the others that come directly after this one.

    A task that judges your own model with ``renew=True`` runs under every action, unless you route to it.

    :param gate: The ``ShiftTestOperator``.
    :param follow_task_ids_if_retrain: The task that corrects the model, ours or your own.
    :param follow_task_ids_if_investigate: The task that calls for a person.
    :param follow_task_ids_if_keep: The task to run when nothing is to be done.
    :param arms_skip_themselves: In a mapped task group Airflow skips no arm. Set this once your own tasks
        raise ``AirflowSkipException`` unless the gate's ``action`` is theirs.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    def __init__(
        self,
        *,
        follow_task_ids_if_retrain: TaskIds,
        follow_task_ids_if_investigate: TaskIds = None,
        follow_task_ids_if_keep: TaskIds = None,
        arms_skip_themselves: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.follow_task_ids_if_retrain = as_list(follow_task_ids_if_retrain)
        self.follow_task_ids_if_investigate = as_list(follow_task_ids_if_investigate)
        self.follow_task_ids_if_keep = as_list(follow_task_ids_if_keep)
        self.arms_skip_themselves = arms_skip_themselves

    @property
    def output(self) -> XComArg:
        """The gate's value. A branch that skips anything has no return value, so this has its own key."""
        return XComArg(self, key=GATE_KEY)

    def choose_branch(self, context: Context) -> list[str]:
        routes = {
            Action.RETRAIN: full_ids(self, self.follow_task_ids_if_retrain),
            Action.INVESTIGATE: full_ids(self, self.follow_task_ids_if_investigate),
            Action.KEEP: full_ids(self, self.follow_task_ids_if_keep),
        }
        routed = tuple(f"{name}." for names in routes.values() for name in names)  # tasks, or their groups
        judges = [
            task.task_id
            for task in self.downstream_list
            if isinstance(task, ChallengeOperator)
            and task.renew
            and not f"{task.task_id}.".startswith(routed)
        ]
        return [*routes[self.chosen_action()], *sorted(judges)]

    def execute(self, context: Context) -> Any:
        self.enter(context)
        chosen = self.choose_branch(context)
        self.log.info("The action is %s. %s", self.gate["action"], self.gate["reason"])
        context["ti"].xcom_push(key=GATE_KEY, value=self.gate)
        if not is_mapped(context):
            return self.do_branch(context, chosen)
        unguarded = sorted(task.task_id for task in self.downstream_list if not getattr(task, "arm_of", None))
        if unguarded and not self.arms_skip_themselves:
            raise AirflowFailException(
                f"In a mapped task group Airflow's branching skips nothing, so {unguarded} would run "
                "whatever the gate decides. Have each raise AirflowSkipException unless gate['action'] is "
                "its own, and then pass arms_skip_themselves=True."
            )
        return chosen


class InvestigateOperator(GateOperator):
    """
    Call for a person, with an event on the asset ``labelshift://investigate/<model name>``.

    :param gate: The ``ShiftBranchOperator``.
    :param fail: Fail instead, so that the alerts you have for failed tasks fire.
    :param environment: Where the model runs from this task on, as on ``FetchModelOperator``.
    """

    arm_of = Action.INVESTIGATE
    ui_color = "#fbe7c6"

    def __init__(self, *, fail: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fail = fail
        declare_asset(self, "investigate")

    def execute(self, context: Context) -> Any:
        self.enter(context)
        message = f"{self.gate['model_uri']}, batch {self.gate['batch_id']}: {_reason_and_todo(self.gate)}"
        if self.fail:
            raise AirflowFailException(message)
        self.log.warning("%s", message)
        emit_asset(context, "investigate", self.gate)
        return self.gate


class KeepOperator(GateOperator):
    """
    Mark that the model was kept. Unlike an empty task, it skips itself in a mapped group.

    :param gate: The ``ShiftBranchOperator``.
    """

    arm_of = Action.KEEP

    def execute(self, context: Context) -> None:
        self.enter(context)
        self.log.info("%s", _reason_and_todo(self.gate))


class DoneOperator(BaseOperator):
    """
    Return the gate's value as it ended, whichever arm ran.

    :param test_id: The id of the ``ShiftTestOperator``.
    :param promote_id: The id of the ``PromoteModelOperator``.
    """

    def __init__(self, *, test_id: str, promote_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.test_id = test_id
        self.promote_id = promote_id

    def execute(self, context: Context) -> Any:
        ti: Any = context["ti"]
        own = {"map_indexes": ti.map_index} if is_mapped(context) else {}
        if not (tested := ti.xcom_pull(task_ids=self.test_id, **own)):
            return None
        name_mapped_task(context, tested["model_name"], tested["gate_id"])
        # An arm that is skipped after a rerun keeps its old value, so the action says which to believe.
        return (
            tested["action"] == Action.RETRAIN and ti.xcom_pull(task_ids=self.promote_id, **own)
        ) or tested


def _reason_and_todo(gate: Mapping[str, Any]) -> str:
    return f"{gate['reason']} {gate.get('todo', '')}".strip()


def as_list(task_ids: TaskIds) -> list[str]:
    return [task_ids] if isinstance(task_ids, str) else list(task_ids or ())


def full_ids(operator: Any, task_ids: list[str]) -> list[str]:
    """Return the ids with their group's prefix, which Airflow insists on, or raise for an unknown one."""
    known = {*operator.dag.task_ids, *operator.dag.task_group_dict}
    resolved = []
    for task_id in task_ids:
        found = next(
            (name for name in (operator.task_group.child_id(task_id), task_id) if name in known), None
        )
        if found is None:
            raise AirflowFailException(
                f"{operator.task_id!r} routes to {task_id!r}, which is not in the DAG. The tasks directly "
                f"after it are {sorted(operator.downstream_task_ids)}."
            )
        resolved.append(found)
    return resolved
