"""The stack's DAG `chargebacks` on PostgreSQL, run in this process: the scheduler would add only minutes."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import log_loss

from tests.e2e.stack import DOCKER
from tests.support.dag_runs import example_dag
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.slow


def test_trickling_revised_and_blocked_outcomes_confirm_a_right_correction(registry, run_dag, monkeypatch):
    world = SimpleNamespace(**runpy.run_path(str(DOCKER / "warehouse.py")))
    model, features = world.train_model()
    registry.register("payments", model, features)
    dag = example_dag("chargebacks")
    with running_postgres() as postgres:
        world.fill_warehouse(postgres.url(), model)
        monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", postgres.airflow_connection())

        assert run_dag(dag, day=1).state == "success"
        assert registry.aliases("payments") == {"champion": "1", "champion-challenger": "2"}
        for day in range(2, 6):
            assert run_dag(dag, day=day).state == "success"
            if registry.aliases("payments")["champion"] != "1":
                break

        ((blocked, revised, to_come),) = postgres.execute(
            """SELECT (SELECT count(*) FROM payments WHERE chance = 0),
                      (SELECT count(*) FROM chargebacks WHERE is_fraud = 0),
                      (SELECT count(*) FROM simulated_chargebacks JOIN payments USING (payment_id)
                       WHERE day = '2026-01-01' AND payment_id NOT IN (SELECT payment_id FROM chargebacks))"""
        )

    assert min(blocked, revised, to_come) > 0
    assert registry.aliases("payments") == {"champion": "2", "champion-previous": "1"}
    rows = world.draw(world.SHIFTED_FRAUD, 20_000, np.random.default_rng(2))
    before, after = (
        log_loss(rows["is_fraud"], registry.load("payments", version).predict_proba(rows[world.FEATURES]))
        for version in "12"
    )
    assert after < 0.9 * before
