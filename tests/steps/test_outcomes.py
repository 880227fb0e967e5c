"""Outcomes that come by id, and exports and dates as they really are, through the steps on real MLflow."""

import re
from functools import partial
from uuid import NAMESPACE_URL, uuid5
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from airflow_labelshift import LateLabels, LoggedPredictions, Monitor, Policy
from airflow_labelshift.errors import DataError
from airflow_labelshift.steps import label_batches
from airflow_labelshift.steps.label_batches import Entry, _by_day
from airflow_labelshift.steps.labels import _may_be_of_earlier_rows
from tests.support.fraud import LABEL, SOURCE
from tests.support.late import Days, day_of, quiet, unseen_fraud


def scored(days, day):
    """The day's rows as serving logged them, and their outcomes."""
    rows = days.rows[day].assign(id=np.arange(len(days.rows[day])) + 10**6 * day, day=day_of(day))
    return rows.drop(columns=LABEL), rows[["id", LABEL]]


def joined(rows, outcomes, **options):
    return LateLabels(partial(outcomes.copy), id="id", rows=partial(rows.copy), batch="day", **options)


def test_outcomes_are_joined_by_id_and_what_is_amiss_is_reported(fraud):
    days = Days(fraud, labels=None)
    first = days.gate(1, quiet).run()
    rows, outcomes = scored(days, 1)
    wrong, strangers = outcomes[:300].assign(**{LABEL: 1}, at="2026-01-01"), outcomes[:7].assign(id=range(7))
    outcomes = pd.concat([pd.concat([outcomes, strangers]).assign(at="2026-01-02"), wrong]).astype(
        {"id": str}
    )

    second = days.gate(2, quiet, labels=joined(pd.concat([rows, rows[:900]]), outcomes, known_at="at")).run()

    assert first.record.data.metrics["audit/labelled_rows"] == 2000
    assert first.record.data.metrics["audit/prevalence/1"] == SOURCE
    assert second.document("provenance")["notes"] == [
        "By 'id', 2,000 outcome(s) match a row; 7 outcome(s) match no row; 300 outcome(s) gave way to a "
        "later one for the same id; 900 row(s) with an outcome repeat an id, which counts once in a batch."
    ]


def test_outcomes_in_a_file_are_joined_to_logged_scores(fraud):
    days, base = Days(fraud, labels=None), fraud.registry.load("fraud", "1")
    first = days.gate(1, quiet).run()
    rows, outcomes = scored(days, 1)
    log = rows[["id", "day"]].assign(score=base.predict_proba(rows[["amount", "velocity"]])[:, 1])
    outcomes.astype(float).to_csv(days.folder / "outcomes.csv", index=False)
    logged = LoggedPredictions(partial(log.copy), scores="score")

    days.gate(2, quiet, labels=LateLabels(str(days.folder), id="id", rows=logged, batch="day")).run()

    assert first.record.data.metrics["audit/prevalence/1"] == SOURCE


def test_a_join_that_matches_almost_nothing_shows_an_id_from_each_side(fraud):
    days = Days(fraud, labels=None)
    days.gate(1, quiet)
    rows, outcomes = scored(days, 1)
    outcomes = outcomes.assign(id=[f"tx-{each}" if each % 500 else str(each) for each in outcomes["id"]])

    with pytest.raises(
        DataError, match=r"Only 4 of the 2,000 outcomes .* like 'tx-1001999' .* like 1000000 in"
    ):
        days.gate(2, quiet, labels=joined(rows, outcomes)).run()


def test_outcomes_from_before_the_first_logged_row_do_not_fail_a_new_gate(fraud):
    days = Days(fraud, labels=None)
    days.gate(1, quiet)
    rows, outcomes = scored(days, 1)
    older = outcomes.assign(id=outcomes["id"] - 5000, at="2025-12-01")

    gate = days.gate(2, quiet, labels=joined(rows, older, known_at="at")).run()

    assert "2,000 outcome(s) match no row" in gate.document("provenance")["notes"][0]


def test_going_live_among_outcomes_of_earlier_rows_leaves_the_new_rows_pending(fraud):
    days = Days(fraud, labels=None)
    first = days.gate(1, quiet).run()
    rows, outcomes = scored(days, 1)
    older = outcomes.query(LABEL + " == 1").assign(id=lambda frame: frame["id"] - 5000, at="2026-01-02")

    gate = days.gate(2, quiet, labels=joined(rows, older, known_at="at", default_label=0)).run()

    assert (gate.result["action"], first.document("audit")["outcome"]) == ("keep", "pending")
    assert "taken to be of rows from before the first batch" in gate.document("provenance")["notes"][0]


def uuids(start):
    return [str(uuid5(NAMESPACE_URL, str(at))) for at in range(start, start + 50)]


@pytest.mark.parametrize(
    ("outcomes", "rows", "batches", "is_early"),
    [
        (range(9000, 9900), range(10_000, 12_000), 90, True),
        ([f"tx-{at}" for at in range(500, 600)], [f"tx-{at}" for at in range(600, 700)], 2, True),
        (uuids(0), uuids(50), 2, True),
        (uuids(0), uuids(50), 25, False),
        (range(20_000, 20_900), range(10_000, 12_000), 2, False),
        (range(100), range(10_000, 12_000), 2, False),
        ([f"TX-{at}" for at in range(500, 600)], [f"tx-{at}" for at in range(500, 700)], 2, False),
        ([f"cu-{at}" for at in range(500, 600)], [f"tx-{at}" for at in range(500, 700)], 2, False),
        ([str(at) for at in range(500, 600)], [f"{at:06}" for at in range(500, 700)], 2, False),
    ],
)
def test_only_ids_that_earlier_rows_could_have_had_excuse_a_join(outcomes, rows, batches, is_early):
    assert _may_be_of_earlier_rows(outcomes, rows, batches=batches) == is_early


@pytest.mark.parametrize("hours", [0, 24], ids=["at midnight", "all day"])
def test_frauds_that_are_all_known_after_one_day_contradict_nothing(fraud, hours):
    days, past, rng = Days(fraud, labels=None, adjust=True), [], np.random.default_rng(0)
    for day in range(1, 7):
        gate = days.gate(day, quiet, rows=1000)
        rows, outcomes = scored(days, day)
        known = pd.Timestamp(day_of(day + 1)) + pd.to_timedelta(hours * rng.random(1000), "h")
        past.append((rows, outcomes.assign(at=known)[outcomes[LABEL] == 1]))
        gate.labels = joined(*map(pd.concat, zip(*past, strict=True)), known_at="at", default_label=0)

        said = gate.run().document("verdict")["reason"]

        assert (gate.result["action"], re.search("failed on [1-9]", said)) == ("keep", None), said
    audits = [days.gates[day].document("audit") for day in (1, 2, 3)]
    assert {each["outcome"] for each in audits} <= {"confirmed", "inconclusive"}
    assert [each["true_prevalence"][1] for each in audits] == pytest.approx([SOURCE] * 3, abs=0.02)


@pytest.mark.parametrize(
    ("is_assessed", "old_rows", "unknown"),
    [(True, 2000, 0), (True, 300, 0), (True, 2000, None), (False, 2000, 0)],
)
def test_an_older_export_of_the_same_day_is_refused(fraud, is_assessed, old_rows, unknown):
    days = Days(fraud)
    first = days.gate(1, quiet)
    if is_assessed:
        first.run()
    days.label(1)
    days.label(1, days.rows[1][:old_rows].assign(**{LABEL: unknown}), name="old")

    with pytest.raises(DataError, match=rf"has {2000 + old_rows:,} rows for batch .* 2,000.* older export"):
        days.gate(2, quiet).run()


def test_a_run_by_hand_leaves_each_date_its_batch(fraud):
    days, base = Days(fraud), fraud.registry.load("fraud", "1")
    first = days.gate(1, quiet, batch_id="2026-01-01T06:00:00+00:00").run()
    days.gate(2, quiet, batch_id="2026-01-02T14:32:10+00:00").run()
    days.label(1, days.rows[1][base.predict(days.rows[1].drop(columns=LABEL)) == 1])

    days.gate(3, quiet, batch_id="2026-01-03T06:00:00+00:00").run()

    assert first.record.data.tags["labelshift.audit"] == "unrepresentative"


@pytest.mark.parametrize(
    ("zone", "named", "others"),
    [
        ("UTC", {"03-28": "03-28T06:00Z", "03-29": "03-29T06:00Z"}, ["03-28T01:15Z", "03-29T14:32Z"]),
        ("UTC", {"03-28": "03-28T00:00+01:00", "03-30": "03-30T00:00+02:00"}, []),
        ("UTC", {"03-07": "03-07T22:00-05:00", "03-08": "03-08T22:00-04:00"}, []),
        ("Europe/Berlin", {"03-29": "03-28T23:00Z", "03-30": "03-29T22:00Z"}, ["03-29T09:41Z"]),
        ("America/New_York", {"03-28": "03-28", "03-29": "03-29T00:00Z"}, []),
        ("UTC", {}, [f"03-{day}T{hour:02}:30Z" for day in (28, 29) for hour in (0, 12)]),
    ],
    ids=["by hand", "east", "west", "logical dates", "dates", "twice a day"],
)
def test_a_date_names_its_own_calendar_days_batch(zone, named, others):
    ids = [*named.values(), *others]
    entries = [Entry(batch_id=f"2026-{each}", time=None, place=(0, 0)) for each in ids]

    found = _by_day(entries, ZoneInfo(zone))

    assert {day[5:10]: entry.batch_id[5:] for day, entry in found.items()} == named


def test_labels_of_approved_rows_alone_are_seen_through_however_old_their_batch(fraud, monkeypatch):
    monkeypatch.setattr(label_batches, "_PAGE", 2)
    days, base = Days(fraud, policy=Policy(horizon=2)), fraud.registry.load("fraud", "1")
    gates = [days.gate(day, quiet).run() for day in (1, 2, 3, 4)]
    days.label(1, days.rows[1][base.predict(days.rows[1].drop(columns=LABEL)) == 0])

    days.gate(5, quiet).run()

    audit = gates[0].document("audit")
    assert (audit["outcome"], "recall" in audit["measured"]) == ("unrepresentative", False)


@pytest.mark.parametrize("default", [0, None])
def test_a_dag_and_the_monitor_decide_alike_on_trickling_outcomes(fraud, default):
    days, base = Days(fraud, labels=None, adjust=True), fraud.registry.load("fraud", "1")
    holdout, rng = pd.read_parquet(fraud.holdout), np.random.default_rng(0)
    monitor = Monitor(holdout.pop(LABEL), base.predict_proba(holdout))
    past, actions = {}, []

    for day in range(1, 7):
        gate, time = days.gate(day, unseen_fraud, rows=1000), f"{day_of(day)}T00:00:00+00:00"
        rows, outcomes = scored(days, day)
        # Frauds come within three days. Good payments come on the third, or never if silence implies them.
        due = np.where(
            outcomes[LABEL], day + rng.integers(1, 4, len(rows)), day + 3 if default is None else 99
        )
        scores = base.predict_proba(rows[["amount", "velocity"]])
        chance = np.where(scores[:, 1] > 0.7, 0.5 * (rng.random(len(rows)) < 0.5), 1)
        past[time] = rows.assign(chance=chance), outcomes.assign(due=np.where(chance, due, 99)), scores
        rows, outcomes = (pd.concat(each[side] for each in past.values()) for side in (0, 1))
        gate.labels = joined(
            rows, outcomes[outcomes["due"] <= day], default_label=default, sampling_probability="chance"
        )
        gate.run()

        twin = check_and_learn(monitor, past, day, default)
        if twin.action == "retrain":
            monitor.adopt(twin)
            assert gate.result["weights"] == pytest.approx(twin.correction_weights, rel=1e-3)
        assert (*gate.answer, gate.result["basis"]) == (twin.verdict, twin.action, twin.basis), day
        if twin.best_estimate:
            assert gate.result["best_prevalence"] == pytest.approx(twin.best_estimate.prevalence, abs=1e-3), (
                day
            )
        actions.append((twin.action, twin.basis))

    assert ("retrain", "labels") in actions


def check_and_learn(monitor, past, day, default):
    """Give the monitor what the DAG's run of `day` finds, and then that day's batch."""
    *earlier, today = past
    for time in earlier:
        rows, outcomes, scores = past[time]
        labels = outcomes[LABEL].where(outcomes["due"] <= day)
        monitor.learn(time, labels, scores, sampling_probability=rows["chance"], default_label=default)
    return monitor.check(past[today][2], batch_id=today, batch_time=today)
