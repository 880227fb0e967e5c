"""The page on costs, followed as written: from tables in PostgreSQL to a cut-off in PostgreSQL."""

import re
from pathlib import Path

import pandas as pd
import pytest

from tests.support.dag_runs import date_of
from tests.support.pages import words
from tests.support.payments import SOURCE, THRESHOLD, money, payments
from tests.support.postgres import running_postgres

pytestmark = pytest.mark.slow

PAGE = (Path(__file__).parents[2] / "docs" / "costs.md").read_text()
ROWS, SURGE = 5000, 0.25


@pytest.fixture
def warehouse(monkeypatch):
    from sqlalchemy import create_engine

    with running_postgres() as server:
        monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", server.airflow_connection())
        server.execute("CREATE TABLE cut_offs (version text, cut_off double precision)")
        server.execute("CREATE TABLE chargebacks (payment_id bigint, reported_at timestamp)")
        engine = create_engine(server.url())
        yield server, lambda name, rows: rows.to_sql(name, engine, if_exists="append", index=False)
        engine.dispose()


def test_the_page_leads_to_a_cheaper_cut_off_in_the_database(warehouse, registry, run_dag, shell):
    (server, add), names, published = warehouse, {}, []
    exec(re.search(r"(?ms)^```python\n(.*?)^```", PAGE)[1], names)
    add("holdout", payments(12_000, SOURCE, seed=0))

    for day, share in enumerate([SOURCE, SURGE, SURGE], 1):
        rows = payments(ROWS, share, seed=day).assign(
            payment_id=range(day * ROWS, (day + 1) * ROWS), day=date_of(day).date()
        )
        add("scored", rows.drop(columns="is_fraud"))
        assert run_dag(names["dag"], day=day).state == "success"
        published += server.execute("SELECT * FROM cut_offs")
        reported = pd.Timestamp(date_of(day + 1).date())
        add("chargebacks", rows.loc[rows["is_fraud"] == 1, ["payment_id"]].assign(reported_at=reported))

    cut, coming = published[-1][1], payments(ROWS, SURGE, seed=9)
    assert published == [("1", THRESHOLD), ("1", THRESHOLD), ("2", cut)]
    assert money(coming, cut, 3000) < 0.8 * money(coming, THRESHOLD, 3000)

    commands = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", PAGE)).splitlines()
    as_json, as_sql, record = map(shell, commands)
    assert (as_json.json["threshold"], as_json.json["operator"]) == (cut, ">=")
    flagged = server.execute(f"SELECT sum({as_sql.out}), sum((score >= {cut!r})::int) FROM scored")
    assert flagged[0][0] == flagged[0][1] > 0
    assert "The labels were those of the batches 2026-01-02" in record.out
    assert f"from 0.06 to {cut:.4g}" in words(Path("change.html").read_text())
