"""Late labels through the steps, on real MLflow."""

import logging
from datetime import timedelta
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from airflow_labelshift import LabelShiftError, LateLabels, LoggedPredictions, Monitor
from airflow_labelshift.models.scorer import LocalScorer
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw, ignoring_the_weights
from tests.support.late import Days, day_of, quiet, unseen_fraud


def shifted(rows, seed):
    return draw(rows, SHIFTED, seed)


def lookalikes(rows, seed):
    """The scores are those of a label shift, but most rows that look like fraud are genuine."""
    frame = shifted(rows, seed)
    return frame.assign(**{LABEL: frame[LABEL] & (np.random.default_rng(seed + 1).random(rows) < 0.3)})


@pytest.fixture
def scored_rows(monkeypatch):
    counts, predict = [], LocalScorer.predict

    def counting(self, frame, **options):
        counts.append(len(frame))
        return predict(self, frame, **options)

    monkeypatch.setattr(LocalScorer, "predict", counting)
    return counts


@pytest.mark.parametrize("adjust", [True, False])
def test_labels_mend_what_the_scores_cannot_see_just_as_the_monitor_does(fraud, adjust):
    days, base = Days(fraud, adjust=adjust), fraud.registry.load("fraud", "1")
    holdout = pd.read_parquet(fraud.holdout)
    monitor = Monitor(holdout.pop(LABEL), base.predict_proba(holdout))

    for day in (1, 2, 3):
        gate = days.run(day, unseen_fraud)
        if day > 1:
            past = days.rows[day - 1]
            monitor.learn(day - 1, past[LABEL], base.predict_proba(past.drop(columns=LABEL)))
        twin = monitor.check(base.predict_proba(days.rows[day].drop(columns=LABEL)), batch_id=day)
        if twin.action == "retrain":
            monitor.adopt(twin)
            assert gate.result["weights"] == pytest.approx(twin.correction_weights, rel=1e-3)
        assert (*gate.answer, gate.result["basis"]) == (twin.verdict, twin.action, twin.basis)
        assert gate.result["best_prevalence"] == pytest.approx(twin.best_estimate.prevalence, abs=1e-3)

    assert days.gates[2].answer == ("stable", "retrain")
    assert days.gates[2].result["reason"].startswith("On 2,000 labelled rows the candidate's log-loss")
    assert days.true_loss(unseen_fraud) < 0.8 * days.true_loss(unseen_fraud, "1")


def test_the_version_that_served_is_measured_on_its_batchs_own_date(fraud):
    days = Days(fraud)
    days.run(1, shifted), days.run(2, shifted), days.run(3, shifted)

    for day, version in ((1, "1"), (2, "2")):
        rows, record = days.rows[day].copy(), days.gates[day].record
        labels, model = rows.pop(LABEL), fraud.registry.load("fraud", version)
        scores, predicted = model.predict_proba(rows)[:, 1], model.predict(rows)
        expected = {
            "loss": metrics.log_loss(labels, scores),
            "accuracy": metrics.accuracy_score(labels, predicted),
            "precision": metrics.precision_score(labels, predicted),
            "recall": metrics.recall_score(labels, predicted),
            "auc": metrics.roc_auc_score(labels, scores),
        }
        assert {name: record.data.metrics[f"measured_{name}"] for name in expected} == pytest.approx(expected)
        (point,) = fraud.registry.client.get_metric_history(record.info.run_id, "measured_auc")
        assert pd.Timestamp(point.timestamp, unit="ms").date() == day_of(day)
        assert days.gates[day].document("audit")["serving_version"] == version


def test_labels_that_trickle_in_or_are_revised_score_no_row_twice(fraud, scored_rows, caplog):
    days = Days(fraud)
    first = days.gate(1, quiet).run()

    def scored_beyond_the_batch(day):
        scored_rows.clear()
        days.gate(day, quiet).run(until="test_shift")
        return sum(scored_rows) - 2000

    days.label(1, days.rows[1][:500])
    assert scored_beyond_the_batch(2) == 500
    days.label(1, days.rows[1][500:800], name="b")
    assert scored_beyond_the_batch(3) == 300
    caplog.clear()
    with caplog.at_level(logging.INFO):
        assert scored_beyond_the_batch(4) == 0
    assert str(days.folder) not in caplog.text
    days.label(1, days.rows[1][:500].assign(**{LABEL: 0}))
    assert scored_beyond_the_batch(5) == 0

    assert first.record.data.metrics["audit/labelled_rows"] == 800
    assert first.record.data.metrics["audit/prevalence/1"] < 0.1


def test_history_from_before_the_first_run_informs_it(fraud):
    days = Days(fraud)
    for day in (-3, -2, -1, 0):
        days.label(day, unseen_fraud(1000, 50 + 2 * day))
    days.label(7, quiet(1000, 9))

    gate = days.gate(1, unseen_fraud).run()

    assert gate.result["outcome"] == "promoted"
    assert gate.result["best_prevalence"][1] == pytest.approx(0.52, abs=0.04)
    assert "Of 4 labelled batches, label shift held on 0" in gate.document("verdict")["assumption"]


def test_labels_younger_than_settled_after_are_used(fraud):
    days = Days(fraud)
    days.labels = LateLabels(str(days.folder), batch="day", settled_after=timedelta(days=2))

    actions = [days.run(day, unseen_fraud).result["action"] for day in (1, 2)]

    assert actions == ["keep", "retrain"]


def test_only_the_flagged_rows_never_pass_for_the_mix(fraud):
    days, base = Days(fraud), fraud.registry.load("fraud", "1")
    first = days.gate(1, quiet).run()
    for day, rows in ((0, quiet(2000, 3)), (1, days.rows[1])):
        flagged = rows[base.predict(rows.drop(columns=LABEL)) == 1]
        days.label(day, flagged)

    gate = days.gate(2, quiet).run()

    audit = first.document("audit")
    assert (audit["outcome"], audit["true_prevalence"]) == ("unrepresentative", None)
    assert audit["measured"] == {"precision": pytest.approx(flagged[LABEL].mean())}
    assert (gate.answer, gate.result["best_prevalence"][1]) == (
        ("stable", "keep"),
        pytest.approx(SOURCE, abs=0.04),
    )
    assert "labels of 2 earlier batches are not used" in gate.result["reason"]


def test_rows_with_known_chances_are_weighted(fraud):
    days, base = Days(fraud), fraud.registry.load("fraud", "1")
    days.labels = LateLabels(str(days.folder), batch="day", sampling_probability="chance")
    first = days.gate(1, quiet, rows=6000).run()
    rows = days.rows[1].assign(chance=np.where(base.predict(days.rows[1].drop(columns=LABEL)), 1, 0.1))
    days.label(1, rows[np.random.default_rng(0).random(len(rows)) < rows["chance"]])

    days.gate(2, quiet).run()

    audit = first.document("audit")
    assert audit["outcome"] == "confirmed"
    assert audit["true_prevalence_low"][1] < SOURCE < audit["true_prevalence_high"][1] < 0.25


def test_a_correction_that_labels_show_to_be_harmful_is_withdrawn_and_not_made_again(fraud):
    days = Days(fraud)

    served = [days.run(day, lookalikes) and fraud.aliases["champion"] for day in (1, 2, 3)]

    assert served[0] == "2"
    assert (
        days.true_loss(lookalikes, served[2])
        <= days.true_loss(lookalikes, "1")
        < days.true_loss(lookalikes, "2")
    )


@pytest.mark.parametrize(
    ("world", "aliases", "state"),
    [
        (shifted, {"champion": "2", "champion-previous": "1"}, "promoted"),
        # The labels propose a correction of their own, which waits in its turn.
        (lookalikes, {"champion": "1", "champion-challenger": "3"}, "withdrawn"),
    ],
)
def test_a_confirmed_promotion_waits_for_labels_to_bear_it_out(fraud, world, aliases, state):
    days = Days(fraud, promote="confirmed")

    first, unlabelled = days.run(1, world), days.gate(2, world).run()
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert "is promoted once labels bear it out" in first.result["reason"]
    assert "waits for labels" in unlabelled.result["reason"]
    days.label(1, days.rows[1][:200])
    days.gate(3, world).run()

    assert fraud.aliases == aliases
    assert fraud.registry.client.get_model_version("fraud", "2").tags["labelshift.state"] == state


def test_an_audit_feeds_the_gates_memory(fraud):
    days = Days(fraud, labels=None)
    first = days.gate(1, unseen_fraud).run()
    days.label(1)
    assert first.audit(days.folder)["audit"] == "classes_changed"

    second = days.gate(2, unseen_fraud).run()
    fraud.registry.purge(first.pinned.run_id)
    third = days.gate(3, unseen_fraud).run()

    assert second.result["outcome"] == "promoted"
    assert second.result["reason"].startswith("By its weights on the labelled rows")
    recall = metrics.recall_score(
        days.rows[1][LABEL], fraud.registry.load("fraud", "1").predict(days.rows[1].drop(columns=LABEL))
    )
    assert second.record.data.metrics["estimated_recall"] == pytest.approx(recall, abs=0.01)
    assert "failed on 1" in third.document("verdict")["assumption"]


@pytest.mark.parametrize("has_features", [True, False])
def test_a_build_that_ignores_the_weights_is_not_promoted(fraud, has_features):
    days, base = Days(fraud, train_fn=ignoring_the_weights), fraud.registry.load("fraud", "1")
    rows = unseen_fraud(2000, 1)
    days.label(0, rows.assign(score=base.predict_proba(rows.drop(columns=LABEL))[:, 1]))
    if not has_features:
        days.labels = LateLabels(LoggedPredictions(str(days.folder), scores="score"), batch="day")

    assert days.gate(1, unseen_fraud).run().result["outcome"] == "lost"


@pytest.mark.parametrize(
    ("spelling", "gap"),
    [
        ("2026-01-13", ""),
        ("13/01/2026", "NULL"),
        ("2026-01-13 01:00:00+01:00", "NA"),
        ("13 Jan 2026", "nan"),
        ("2026/01/13 00:00:00 UTC", " "),
    ],
)
def test_a_csv_from_a_left_join_is_read_whatever_its_dates_and_gaps(fraud, spelling, gap):
    days = Days(fraud)
    first = days.gate(13, quiet).run()
    rows = days.rows[13].assign(Day=spelling, **{LABEL: days.rows[13][LABEL].where(np.arange(2000) < 700)})
    rows.to_csv(days.folder / "labels.csv", index=False, na_rep=gap, sep=";")

    days.gate(14, quiet).run()

    assert first.record.data.metrics["audit/labelled_rows"] == 700


def test_ids_that_match_no_batch_are_pointed_out(fraud):
    days = Days(fraud)
    assert "No labels have arrived" in days.gate(1, quiet).run().document("provenance")["notes"][0]
    days.rows[1].assign(day="2026-01-01 06:00").to_parquet(days.folder / "a.parquet")
    assert "no batch is audited" in days.gate(2, quiet).run().document("provenance")["notes"][0]
    days.rows[1].assign(day="Monday").to_parquet(days.folder / "a.parquet")

    with pytest.raises(LabelShiftError, match=r"'Monday', which is no batch .* has no sure place in time"):
        days.gate(3, quiet).run()


def test_a_date_names_the_one_batch_of_that_day(fraud):
    days = Days(fraud)
    first = days.run(1, quiet, batch_id="2026-01-01T06:00:00+00:00")

    days.run(2, quiet, batch_id="2026-01-02T06:00:00+00:00")

    assert first.record.data.tags["labelshift.audit"] == "confirmed"


def test_labels_that_are_taken_back_are_not_acted_on(fraud):
    days = Days(fraud, adjust=True)
    days.label(0, unseen_fraud(2000, 1))
    gate = days.gate(1, quiet).run(until="retrain")
    days.label(0, unseen_fraud(2000, 1).assign(**{LABEL: None}))

    assert gate.run(start="promote").result["outcome"] == "lost"
    assert days.gate(2, quiet).run().document("verdict")["assumption"] is None


def test_numbered_batches_need_no_dates(fraud):
    days = Days(fraud)
    history = pd.concat(unseen_fraud(500, week).assign(day=f"week {week}") for week in (9, 10, 12))
    days.labels = LateLabels(partial(history.copy), batch="day")

    gate = days.gate(1, unseen_fraud, batch_id="week 11").run()

    assert "Of 2 labelled batches" in gate.document("verdict")["assumption"]


def test_what_is_stored_of_a_large_batch_is_bounded_and_its_mix_exact(fraud, scored_rows):
    days = Days(fraud)
    first = days.gate(1, quiet, rows=200_000).run()
    days.label(1)
    scored_rows.clear()

    second = days.gate(2, quiet).run()

    assert sum(scored_rows) < 55_000
    assert first.record.data.metrics["audit/prevalence/1"] == pytest.approx(SOURCE)
    assert fraud.registry.file(second.record, "labels/all.npz").stat().st_size < 30_000


def test_a_lost_copy_of_the_labels_is_made_again(fraud):
    days = Days(fraud)
    days.run(1, quiet)
    fraud.registry.file(days.run(2, quiet).record, "labels/all.npz").write_bytes(b"damaged")

    assert "Of 2 labelled batches, label shift held on 2" in days.run(3, quiet).result["reason"]


def test_a_new_holdout_does_not_make_a_learnt_correction_look_like_a_shift(fraud):
    days = Days(fraud, adjust=True)
    for day in (1, 2):
        learnt = days.run(day, unseen_fraud)
    assert (learnt.result["basis"], learnt.result["outcome"]) == ("labels", "promoted")
    draw(3000, SOURCE, seed=7).to_parquet(fraud.holdout)

    assert days.run(3, unseen_fraud).result["verdict"] == "stable"
