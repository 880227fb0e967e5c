"""A batch's id names the same batch however a file or a frame has stored it."""

from decimal import Decimal

import numpy as np
import pytest

from airflow_labelshift import LabelShiftError
from airflow_labelshift.data import late
from airflow_labelshift.decision.batch_ids import batch_key
from airflow_labelshift.steps.audit import find_batch
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import LABEL
from tests.support.late import Days, quiet
from tests.support.watching import SOURCE, Watched

FLOATS = [
    20240101.0,
    np.float64(20240101),
    "20240101.0",
    " 20240101.00",
    Decimal("20240101.0"),
    "2.0240101E7",
]


@pytest.mark.parametrize(
    ("checked", "learnt"), [*((20240101, each) for each in FLOATS), (20240101.0, "2024-01-01")]
)
def test_the_monitor_refuses_flagged_rows_whose_id_is_a_float(checked, learnt):
    watched = Watched()
    labels, scores = watched.draw(SOURCE)
    watched.monitor.check(scores, batch_id=checked)
    flagged = scores.argmax(axis=1) == 1

    assert watched.monitor.learn(learnt, labels[flagged], scores[flagged]).outcome == "unrepresentative"


@pytest.mark.parametrize("number", [0, -3, 202401, 2024010112, 20240101120, 202401011200, 20240101120000])
def test_any_whole_number_has_one_key(number):
    assert {batch_key(each) for each in (number, float(number), f"{number}.0")} == {str(number)}


def test_ids_that_only_look_alike_stay_apart():
    ids = ["1.1", "1.10", "1", "01", "v1.0", "v1", "2.02401E+07", "20240100"]

    assert len(set(map(batch_key, ids))) == len(ids)


@pytest.mark.parametrize("batch_id", [np.float32(20240101), 20240101120000001.0])
def test_a_float_too_narrow_for_its_id_is_refused(batch_id):
    with pytest.raises(LabelShiftError, match="cannot tell such long ids apart"):
        batch_key(batch_id)


def flagged_rows(days):
    rows = days.rows[1]
    return rows[days.fraud.registry.load("fraud", "1").predict(rows.drop(columns=LABEL)) == 1]


@pytest.mark.parametrize("file_format", ["parquet", "csv"])
def test_the_step_refuses_flagged_rows_whose_id_is_a_float(fraud, file_format):
    days = Days(fraud)
    first = days.gate(1, quiet, batch_id="20260101").run()
    rows = flagged_rows(days).assign(day=20260101.0)
    getattr(rows, f"to_{file_format}")(days.folder / f"labels.{file_format}", index=False)

    days.gate(2, quiet, batch_id="20260102").run()

    assert first.document("audit")["outcome"] == "unrepresentative"


def test_labels_that_were_stored_as_history_under_the_floats_key_are_audited(fraud, monkeypatch):
    days = Days(fraud)
    first = days.gate(1, quiet, batch_id="20260101").run()
    flagged_rows(days).assign(day=20260101.0).to_parquet(days.folder / "labels.parquet")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(late, "batch_key", lambda batch_id: str(batch_id).removesuffix(".0"))
        days.gate(2, quiet, batch_id="20260102").run()
    assert "labelshift.audit" not in first.record.data.tags

    third = days.gate(3, quiet, batch_id="20260103").run()

    assert first.document("audit")["outcome"] == "unrepresentative"
    assert "labels of 1 earlier batch" in third.result["reason"]


@pytest.mark.parametrize(("own", "asked"), [("20260101", "20260101.0"), ("20260101.0", "20260101")])
def test_an_audit_finds_the_batch_under_either_spelling(fraud, own, asked):
    gate = Days(fraud, labels=None).gate(1, quiet, batch_id=own).run(until="test_shift")

    with connect(gate.endpoint) as session:
        found = find_batch(session, experiment=fraud.registry.experiment, batch_id=asked, gate_id=None)

    assert found.run_id == gate.pinned.run_id
