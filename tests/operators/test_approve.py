import json
import sys
import time
from datetime import timedelta

import pytest

from airflow_labelshift import LabelShiftError
from airflow_labelshift.compat import AIRFLOW_VERSION
from tests.support.fraud import SHIFTED, ignoring_the_weights
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import run_gate

needs_parking = pytest.mark.skipif(AIRFLOW_VERSION < (3, 3), reason="dag.test() cannot wait for a person")


def run_and_respond(run_dag, dag, respond, state="success"):
    """Run the DAG, and call `respond(request, session)` once its task waits. Return the request's text."""
    from airflow.models.hitl import HITLDetail
    from airflow.utils.session import create_session

    asked, sleep = [], time.sleep

    # `dag.test()` overwrites an answer that comes before it has parked the task and gone to sleep.
    def respond_or_sleep(seconds):
        if sys._getframe(1).f_code.co_name != "test":
            return sleep(seconds)
        with create_session(scoped=False) as session:
            (request,) = [r for r in session.query(HITLDetail) if r.task_instance.dag_id == dag.dag_id]
            if request.task_instance.state == "failed":  # It also sleeps while a failure spreads.
                return None
            assert not asked, "the task still waits"
            asked.append((f"{request.subject}\n{request.body}", request.assigned_users))
            return respond(request, session)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "sleep", respond_or_sleep)
        assert run_dag(dag).state == state
    return asked[0]


def answering(option):
    """Answer through the function behind Airflow's REST endpoint."""
    from airflow.api_fastapi.app import init_auth_manager
    from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
    from airflow.api_fastapi.core_api.datamodels.hitl import UpdateHITLDetailPayload
    from airflow.api_fastapi.core_api.routes.public.hitl import update_hitl_detail

    init_auth_manager()
    user = SimpleAuthManagerUser(username="risk-lead", role="op")

    def respond(request, session):
        task = request.task_instance
        payload = UpdateHITLDetailPayload(chosen_options=[option])
        update_hitl_detail(task.dag_id, task.run_id, task.task_id, payload, user, session)

    return respond


@needs_parking
def test_an_approved_challenger_is_promoted_and_the_approver_recorded(fraud, run_dag):
    dag = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", approvers=["risk-lead"])

    text, approvers = run_and_respond(run_dag, dag, answering("Approve"))

    assert "Promote version 2 of fraud to champion?" in text
    assert "recall" in text.lower()
    assert approvers == [{"id": "risk-lead", "name": "risk-lead"}]
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    (run,) = fraud.registry.runs()
    approval = fraud.registry.document(run, "provenance")["approval"]
    assert (approval["decision"], approval["by"]) == ("approved", "risk-lead")


@needs_parking
def test_while_it_waits_its_button_and_its_message_lead_to_the_candidate(fraud, run_dag, monkeypatch):
    from airflow.models.xcom import XComModel

    connection = {"conn_type": "mlflow", "host": fraud.registry.uri, "extra": {"ui_url": "localhost:5000"}}
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", json.dumps(connection))
    monkeypatch.setenv("AIRFLOW__API__BASE_URL", "http://localhost:8080")
    told, buttons, approve = [], [], answering("Approve")
    notifiers = dict.fromkeys(("challenger", "promoted"), lambda context: told.append(context["labelshift"]))
    dag = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", notifiers=notifiers)

    def respond(request, session):
        found = session.query(XComModel).filter_by(dag_id=dag.dag_id, task_id="gate.approve", key="links")
        buttons.append(str(found.one().value))
        return approve(request, session)

    run_and_respond(run_dag, dag, respond)

    assert "http://localhost:5000/#/models/fraud/versions/2" in buttons[0]
    assert [notice["event"] for notice in told] == ["challenger", "promoted"]
    assert "/tasks/gate.approve/required_actions" in told[0]["links"]["approval"]
    assert "This was done by risk-lead" in told[1]["reason"]


@pytest.mark.skipif(AIRFLOW_VERSION < (3, 1), reason="Airflow has no human-in-the-loop task")
def test_airflow_s_own_list_of_notifiers_still_reaches_the_approval(fraud):
    dag = gate_dag(fraud, "batch.csv", promote="approval", task_kwargs={"approve": {"notifiers": [print]}})

    assert dag.get_task("gate.approve").notifiers == [print]


@needs_parking
def test_a_rejected_mix_is_not_proposed_again(fraud, run_dag):
    dag = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", gate_id="gate")

    run_and_respond(run_dag, dag, answering("Reject"))

    assert fraud.aliases == {"champion": "1"}
    assert fraud.registry.runs()[0].data.tags["labelshift.outcome"] == "declined"
    assert run_gate(fraud, SHIFTED, 2).answer == ("label_shift", "keep")


@needs_parking
@pytest.mark.parametrize(
    ("verb", "option", "serves", "said"),
    [("promote", "Reject", "2", "promoted by ada"), ("decline", "Approve", "1", "declined by ada")],
)
def test_an_answer_that_conflicts_with_an_earlier_one_fails_and_says_so(
    fraud, run_dag, shell, verb, option, serves, said
):
    dag, needs = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", gate_id="gate"), []

    def respond(request, session):
        needs.extend(shell("status --json").json["gates"][0]["attention"])
        assert shell(f"{verb} gate").code == 0
        return answering(option)(request, session)

    run_and_respond(run_dag, dag, respond, state="failed")

    assert "/tasks/gate.approve/required_actions" in needs[0]["approval"]
    (need,) = shell("status --json").json["gates"][0]["attention"]
    assert (need["kind"], fraud.aliases["champion"]) == ("failed", serves)
    assert "This answer had no effect" in need["reason"]
    assert said in need["reason"]


@needs_parking
def test_with_no_answer_in_time_the_winner_stays_the_challenger(fraud, run_dag, shell):
    from airflow.jobs.job import Job
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner

    def let_expire(request, session):
        time.sleep(1.5)
        SchedulerJobRunner(Job()).check_awaiting_input_timeouts(session=session)

    dag = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", approval_timeout=timedelta(seconds=1))

    run_and_respond(run_dag, dag, let_expire)

    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert shell("status --json").json["gates"][0]["attention"][0]["approval"] is None
    assert (
        fraud.registry.document(fraud.registry.runs()[0], "provenance")["approval"]["decision"] == "expired"
    )


@pytest.mark.versions
@pytest.mark.skipif(AIRFLOW_VERSION < (3, 1), reason="Airflow has no human-in-the-loop task")
def test_nobody_is_asked_about_a_candidate_that_lost(fraud, run_dag):
    result = run_dag(gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", train_fn=ignoring_the_weights))

    assert result.state == "success"
    assert (result.xcom("promote")["outcome"], fraud.versions) == ("lost", ["1"])


@pytest.mark.versions
@pytest.mark.skipif(AIRFLOW_VERSION >= (3, 1), reason="Airflow has the human-in-the-loop task")
def test_an_older_airflow_is_told_what_to_use_instead(fraud):
    with pytest.raises(LabelShiftError, match=r"Airflow 3\.1 or later.*promote=False"):
        gate_dag(fraud, "batch.csv", promote="approval")
