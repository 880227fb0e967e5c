"""What people do around a gate, and what it must make of each: a new holdout, a copy, a move by hand."""

import numpy as np
import pandas as pd
import pytest
import requests
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import LabelShiftError, LoggedPredictions, Monitor
from airflow_labelshift.data import open_files
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.gate.events import OUTSIDER, AliasMoved
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw
from tests.support.gate_steps import Gate, run_gate

RETRAIN, HELD, STABLE = ("label_shift", "retrain"), ("label_shift", "keep"), ("stable", "keep")
PROD = "models:/prod@champion"


def copy_champion(fraud):
    client = fraud.registry.client
    version = client.copy_model_version("models:/fraud@champion", "prod").version
    client.set_registered_model_alias("prod", "champion", version)


def mean_score(fraud, name, share):
    """A model that is right for a mix gives its share as the mean score."""
    model = fraud.registry.load(name, fraud.registry.aliases(name)["champion"])
    return model.predict_proba(draw(20_000, share, seed=4).drop(columns=LABEL))[:, 1].mean()


def test_weights_stay_relative_to_the_bases_own_mix_when_the_holdout_is_refreshed(fraud):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    draw(3000, SHIFTED, seed=7).to_parquet(fraud.holdout)

    assert run_gate(fraud, SHIFTED, 2, adjust=True).answer == STABLE
    further = run_gate(fraud, 0.85, 3, adjust=True)

    assert further.document("weights")["source_prevalence"] == pytest.approx([0.8, 0.2])
    assert fraud.true_loss(further.result["new_version"], 0.85) < 0.9 * fraud.true_loss("2", 0.85)
    assert mean_score(fraud, "fraud", 0.85) == pytest.approx(0.85, abs=0.03)
    assert run_gate(fraud, SOURCE, 4, adjust=True).result["new_version"] == "1"


def test_a_new_holdout_that_shows_the_serving_correction_to_be_wrong_has_it_replaced(fraud):
    # Half of the first holdout's genuine rows were labelled fraud, so it misread every batch.
    sound = pd.read_parquet(fraud.holdout)
    wrong = pd.concat([draw(2400, 0, seed=5), draw(600, 0.5, seed=6).assign(**{LABEL: 1})])
    wrong.to_parquet(fraud.holdout)
    batch = fraud.batch(0.4)
    Gate(fraud, batch, day=1, adjust=True).run()
    assert Gate(fraud, batch, day=2, adjust=True).run().answer == STABLE
    sound.to_parquet(fraud.holdout)

    again = Gate(fraud, batch, day=3, adjust=True).run()

    assert (again.result["outcome"], again.document("test")["reference"]) == ("promoted", "holdout")
    assert mean_score(fraud, "fraud", 0.4) == pytest.approx(0.4, abs=0.03)


def test_a_stated_source_mix_replaces_the_measured_one_and_stays(fraud):
    run_gate(fraud, SOURCE, 1)

    gates = run_gate(fraud, 0.1, 2, source_prevalence=0.1), run_gate(fraud, 0.1, 3)

    assert [gate.document("weights")["source_prevalence"][1] for gate in gates] == pytest.approx([0.1, 0.1])


def test_a_copied_correction_is_known_by_its_files_and_its_base_is_found(fraud):
    run_gate(fraud, SHIFTED, 1)
    copy_champion(fraud)
    draw(3000, SHIFTED, seed=7).to_parquet(fraud.holdout)

    same = run_gate(fraud, SHIFTED, 2, model_uri=PROD)
    assert (same.answer, same.pinned.base_uri) == (STABLE, "models:/fraud/1")

    for day, share in enumerate((0.9, SOURCE, SHIFTED), 3):
        assert run_gate(fraud, share, day, model_uri=PROD).result["outcome"] == "promoted"
        assert mean_score(fraud, "prod", share) == pytest.approx(share, abs=0.04)
    assert fraud.versions == ["1", "2"]


def test_a_copied_correction_whose_base_is_gone_is_refused_even_if_another_model_took_its_place(fraud):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    copy_champion(fraud)
    fraud.registry.client.delete_registered_model("fraud")
    assert fraud.register(LogisticRegression(C=0.001)) == "1"

    with pytest.raises(LabelShiftError, match="correction of version 1 of 'fraud', which was deleted"):
        run_gate(fraud, SHIFTED, 2, model_uri=PROD)


def test_a_model_that_is_deleted_and_registered_anew_inherits_nothing(fraud):
    run_gate(fraud, SOURCE, 1)
    fraud.registry.client.delete_registered_model("fraud")
    for file in (fraud.train, fraud.holdout):
        draw(3000, SHIFTED, seed=len(file)).to_parquet(file)
    fraud.register()

    gate = run_gate(fraud, SHIFTED, 2)

    assert (gate.answer, len(gate.document("history")["batches"])) == (STABLE, 1)


def test_a_renamed_model_keeps_its_base_its_history_and_its_rollback(fraud):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    fraud.registry.client.rename_registered_model("fraud", "renamed")
    fraud.name = "renamed"

    later = run_gate(fraud, SHIFTED, 2)
    fraud.move("1")

    assert (later.answer, len(later.document("history")["batches"])) == (STABLE, 2)
    assert "rolled back version 2" in run_gate(fraud, SHIFTED, 3).result["reason"]


def test_accepting_challengers_by_hand_is_no_rollback_and_every_move_says_who_and_why(fraud):
    for day, share in enumerate((SHIFTED, SOURCE), 1):
        fraud.move(run_gate(fraud, share, day, promote=False, adjust=True).result["new_version"])

    assert run_gate(fraud, SHIFTED, 3, adjust=True).result["outcome"] == "promoted"
    fraud.move("1")

    moves = run_gate(fraud, SOURCE, 4).events(AliasMoved)
    assert [(move.old, move.new, move.by, move.why.code) for move in moves][-4:] == [
        ("1", "2", OUTSIDER, "accepted"),
        ("2", "1", OUTSIDER, "accepted"),
        ("1", "3", "the gate gate", "compared"),
        ("3", "1", OUTSIDER, "rolled_back"),
    ]
    states = [fraud.registry.client.get_model_version("fraud", n).tags["labelshift.state"] for n in "23"]
    assert states == ["replaced", "rolled_back"]
    fraud.register()
    (move,) = run_gate(fraud, SOURCE, 5).events(AliasMoved)
    assert (move.old, move.new, move.why.code) == ("1", "4", "new_base")


def test_a_rollback_counts_only_for_its_own_alias(fraud):
    canary = {"model_uri": "models:/fraud@canary", "adjust": True}
    run_gate(fraud, SHIFTED, 1, adjust=True)
    fraud.move("2", "canary")
    assert run_gate(fraud, SHIFTED, 1, **canary).answer == STABLE
    fraud.move("1", "canary")

    assert run_gate(fraud, SHIFTED, 2, **canary).result["outcome"] == "promoted"
    assert run_gate(fraud, SHIFTED, 2).answer == STABLE
    fraud.move("1")
    assert run_gate(fraud, SHIFTED, 3).answer == HELD
    assert run_gate(fraud, SHIFTED, 3, **canary).answer == STABLE


def test_a_rollback_outlives_every_run_and_the_experiment(fraud):
    first = run_gate(fraud, SHIFTED, 1, adjust=True)
    fraud.move("1")
    second, third = (run_gate(fraud, SHIFTED, day) for day in (2, 3))
    for gate in (first, second):
        fraud.registry.purge(gate.pinned.run_id)

    assert run_gate(fraud, SHIFTED, 4).answer == third.answer == HELD
    fraud.registry.experiment = "another"
    assert run_gate(fraud, SHIFTED, 5).answer == HELD


@pytest.mark.parametrize(
    "changed", [{"classes": [1, 0]}, {"threshold": 0.3}, {"classes": ["1", "0"]}], ids=str
)
def test_stored_figures_are_matched_by_class_name_when_the_arguments_change(fraud, changed):
    run_gate(fraud, SHIFTED, 1, adjust=True)

    later = run_gate(fraud, SHIFTED, 2, adjust=True, **changed)

    fraud_at = [int(label) for label in later.result["classes"]].index(1)
    assert later.answer == STABLE
    assert later.document("weights")["serving_prevalence"][fraud_at] == pytest.approx(SHIFTED, abs=0.04)
    assert later.document("weights")["source_prevalence"][fraud_at] == pytest.approx(SOURCE)
    shares = [batch["prevalence"][fraud_at] for batch in later.document("history")["batches"]]
    assert shares == pytest.approx([SHIFTED] * 2, abs=0.05)
    run_gate(fraud, 0.05, 3, adjust=True, **changed)
    assert mean_score(fraud, "fraud", 0.05) == pytest.approx(0.05, abs=0.03)


def test_a_serving_correction_is_not_read_under_other_class_names(fraud):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    rows = pd.read_parquet(fraud.holdout)
    scores = fraud.registry.load("fraud", "1").predict_proba(rows.drop(columns=LABEL))[:, 1]
    pd.DataFrame({"score": scores, LABEL: np.array(["bad", "good"])[rows[LABEL]]}).to_parquet("log.parquet")
    logged = open_files("log.parquet").with_logged(LoggedPredictions("log", scores="score", model_version=1))
    gate = Gate(fraud, logged, day=2)
    gate.holdout = logged

    with pytest.raises(
        LabelShiftError, match=r"made for the classes \[0, 1\], but the holdout has \['bad', 'good'\]"
    ):
        gate.run()


@pytest.mark.parametrize("way_out", ["delete", "redate", "new base"])
def test_a_batch_dated_a_year_ahead_calls_a_person_and_there_is_a_way_out(fraud, way_out):
    stray = run_gate(fraud, SOURCE, 366)
    quiet, blocked = run_gate(fraud, SOURCE, 2), run_gate(fraud, SHIFTED, 3)

    assert "delete its MLflow run" in quiet.report()
    assert blocked.answer == ("label_shift", "investigate")
    assert "'day 366' is dated 2027-01-01" in blocked.result["reason"]
    if way_out == "delete":
        fraud.registry.client.delete_run(stray.pinned.run_id)
    elif way_out == "redate":
        run_gate(fraud, SOURCE, 1, batch_id="day 366")
    else:
        fraud.register()
    assert run_gate(fraud, SHIFTED, 4, adjust=True).result["outcome"] == "promoted"


def test_a_scheduled_day_that_is_cleared_after_a_run_by_hand_is_a_backfill(fraud):
    scheduled = run_gate(fraud, SOURCE, 1, is_scheduled=True)
    assert run_gate(fraud, SHIFTED, 2, adjust=True).result["outcome"] == "promoted"

    assert scheduled.run().answer == STABLE
    assert fraud.aliases["champion"] == "2"


def test_the_next_scheduled_run_clears_the_failure_of_a_run_by_hand(fraud, shell):
    with pytest.raises(LabelShiftError):
        Gate(fraud, "not_there_yet.parquet", day=2).run()
    assert [need["kind"] for need in shell("status --json").json["gates"][0]["attention"]] == ["failed"]

    run_gate(fraud, SOURCE, 1, is_scheduled=True)

    assert shell("status --json").json["gates"][0]["attention"] == []


def test_a_backfill_behind_a_run_of_batches_calls_nobody(fraud):
    for day in range(100, 104):
        run_gate(fraud, SOURCE, day)

    assert [run_gate(fraud, SHIFTED, day).answer for day in (1, 2)] == [HELD, HELD]


def test_a_quiet_day_backfilled_before_a_correction_is_stable_for_the_dag_and_for_monitor(fraud):
    base, holdout = fraud.registry.load("fraud", "1"), pd.read_parquet(fraud.holdout)
    monitor = Monitor(holdout.pop(LABEL), base.predict_proba(holdout))
    for day, share in ((1, SOURCE), (3, SHIFTED), (2, SOURCE)):
        batch = fraud.batch(share)
        gate = Gate(fraud, batch, day=day, adjust=True).run()
        assessment = monitor.check(base.predict_proba(pd.read_parquet(batch)), batch_id=day, batch_time=day)
        if assessment.action == "retrain":
            monitor.adopt(assessment)

    assert gate.answer == (assessment.verdict, assessment.action) == STABLE
    assert gate.pinned.model_version == "2"
    assert "against version 1 of" in gate.report()


def test_no_run_needs_the_files_of_an_earlier_one(fraud):
    batch = fraud.batch(SHIFTED, labelled=True)
    first, second = run_gate(fraud, SOURCE, 1), Gate(fraud, batch, day=2, adjust=True).run()
    fraud.registry.purge(first.pinned.run_id)

    assert second.audit(batch)["holds"]
    for file in (fraud.registry.folder / "mlruns").glob(
        f"*/{second.pinned.run_id}/artifacts/labelshift/**/*.*"
    ):
        file.unlink()
    third = run_gate(fraud, SHIFTED, 3)
    assert (third.answer, len(third.document("history")["batches"])) == (STABLE, 2)


@pytest.mark.parametrize(("share", "start"), [(SHIFTED, "promote"), (SOURCE, "fetch_model")])
def test_a_rerun_keeps_the_audit_in_the_report(fraud, share, start):
    batch = fraud.batch(share, labelled=True)
    gate = Gate(fraud, batch, adjust=True).run()
    gate.audit(batch)

    gate.run(start=start)

    assert "Against labels that arrived later" in gate.report()


def refused(*arguments):
    response = requests.Response()
    response.status_code = 401
    raise requests.HTTPError("401 from the feature store", response=response)


def test_an_error_of_the_users_own_code_is_not_taken_for_mlflows(fraud):
    for gate in (Gate(fraud, CallableSource(refused)), Gate(fraud, fraud.batch(SHIFTED), train_fn=refused)):
        with pytest.raises(requests.HTTPError, match="feature store") as failure:
            gate.run()
        assert failure.traceback[-1].name == "refused"


def test_a_slow_refit_is_dropped_once_a_later_batch_has_moved_the_other_way(fraud):
    slow = Gate(fraud, fraud.batch(SHIFTED), day=1, adjust=True).run(until="retrain")
    assert Gate(fraud, fraud.batch(0.01), day=2).run(until="test_shift").answer == RETRAIN

    slow.run_task("promote")

    assert (slow.result["outcome"], fraud.versions) == ("superseded", ["1"])


def test_a_backfill_under_a_new_base_changes_nothing(fraud):
    run_gate(fraud, SOURCE, 30)
    fraud.register()

    assert run_gate(fraud, SHIFTED, 1).answer == HELD


def balanced_holdout(fraud, path=None):
    draw(3000, 0.5, seed=9).to_parquet(path or fraud.holdout)
    return str(path)


def test_a_gate_does_not_take_its_source_mix_from_another_aliass_population(fraud):
    fraud.move("1", "eu")
    holdout = balanced_holdout(fraud, fraud.folder / "eu.parquet")
    run_gate(fraud, 0.5, 1, model_uri="models:/fraud@eu", holdout=holdout, gate_id="eu", promote=False)

    assert run_gate(fraud, SOURCE, 1).answer == STABLE


def test_a_wrong_holdout_that_no_batch_was_assessed_on_leaves_no_trace(fraud):
    balanced_holdout(fraud)
    Gate(fraud, fraud.batch(SOURCE)).run(until="confusion_matrix")
    draw(3000, SOURCE, seed=2).to_parquet(fraud.holdout)

    assert run_gate(fraud, SOURCE, 2).answer == STABLE


@pytest.mark.parametrize("act", ["registered again", "another experiment"])
def test_the_source_mix_is_found_again_beside_a_refreshed_holdout(fraud, act):
    run_gate(fraud, SHIFTED, 1, adjust=True)
    run_gate(fraud, SOURCE, 2, adjust=True)
    draw(3000, SHIFTED, seed=7).to_parquet(fraud.holdout)
    if act == "another experiment":
        fraud.registry.experiment = "other"
    else:
        client = fraud.registry.client
        fraud.move(
            client.create_model_version("fraud", client.get_model_version("fraud", "1").source).version
        )

    gate = run_gate(fraud, SOURCE, 3)

    assert gate.answer == STABLE
    assert "the base is taken to be made for 20%" in gate.report()
