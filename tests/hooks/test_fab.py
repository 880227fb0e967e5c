"""Approval under the FAB auth manager, whose users' ids are numbers."""

import sys
import time

import pytest

from tests.support.fraud import SHIFTED
from tests.support.gate_dags import gate_dag

pytestmark = pytest.mark.slow

FAB = "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager"


@pytest.fixture
def approved_by(fraud, run_dag, monkeypatch):
    """Run a gate, and have each user in turn approve through the function behind Airflow's endpoint."""
    from airflow.api_fastapi.core_api.datamodels.hitl import UpdateHITLDetailPayload
    from airflow.api_fastapi.core_api.routes.public import hitl
    from airflow.models.hitl import HITLDetail
    from airflow.providers.fab.auth_manager.fab_auth_manager import FabAuthManager
    from airflow.providers.fab.auth_manager.models import User
    from airflow.utils.session import create_session
    from fastapi import HTTPException

    with create_session() as session:
        User.metadata.create_all(session.get_bind())
    monkeypatch.setenv("AIRFLOW__CORE__AUTH_MANAGER", FAB)
    monkeypatch.setattr(hitl, "get_auth_manager", FabAuthManager)

    def run(approvers, users):
        dag = gate_dag(fraud, fraud.batch(SHIFTED), promote="approval", approvers=approvers)
        waiting, refused, sleep = list(users), [], time.sleep

        def answer_or_sleep(seconds):
            if sys._getframe(1).f_code.co_name != "test":
                return sleep(seconds)
            assert fraud.aliases["champion"] == "1"
            number, name = waiting.pop(0)
            with create_session(scoped=False) as session:
                tasks = (request.task_instance for request in session.query(HITLDetail))
                (place,) = [(t.dag_id, t.run_id, t.task_id) for t in tasks if t.dag_id == dag.dag_id]
                answer = UpdateHITLDetailPayload(chosen_options=["Approve"])
                try:
                    return hitl.update_hitl_detail(*place, answer, User(id=number, username=name), session)
                except HTTPException:
                    return refused.append(name)

        monkeypatch.setattr(time, "sleep", answer_or_sleep)
        assert run_dag(dag).state == "success"
        assert fraud.aliases["champion"] == "2"
        return fraud.registry.document(fraud.registry.runs()[0], "provenance")["approval"]["by"], refused

    return run


def test_an_approver_by_name_may_answer_and_nobody_else_s_answer_counts(approved_by):
    assert approved_by(["risk-lead", "9"], [(3, "9"), (7, "risk-lead")]) == ("risk-lead", [])


def test_airflow_itself_keeps_others_out_where_all_approvers_are_ids(approved_by):
    assert approved_by(["7"], [(3, "intern"), (7, "risk-lead")]) == ("risk-lead", ["intern"])
