import re

import pytest

from airflow_labelshift.compat import AIRFLOW_VERSION
from tests.support.dag_runs import EXAMPLES, example_dag
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_dags import MEASURING
from tests.support.late import Days, day_of, quiet, unseen_fraud

pytestmark = pytest.mark.skipif(AIRFLOW_VERSION < (3, 1), reason="the examples need airflow.sdk and approval")


@pytest.fixture(autouse=True)
def data_folder(registry, monkeypatch):
    monkeypatch.setenv("FRAUD_DATA", str(registry.folder / "data"))


def test_the_scheduled_gate_corrects(fraud, run_dag):
    fraud.batch(SHIFTED, path="incoming/2026-01-01/part.parquet")

    result = run_dag(example_dag("scheduled_retraining"), day=1)

    assert result.succeeded() == MEASURING | {"retrain", "promote", "done", "after_the_gate"}
    assert fraud.aliases["champion"] == "2"


def test_a_batch_is_audited_against_its_reviewed_rows(registry, run_dag):
    fraud = Fraud(registry, name="fraud-audited")
    batch = fraud.batch(SHIFTED, path="reviewed/2026-01-01.parquet", labelled=True)
    incoming = fraud.folder / "incoming" / "2026-01-01"
    incoming.mkdir(parents=True)
    (incoming / "part.parquet").symlink_to(batch)

    states = run_dag(example_dag("label_audit"), day=1).states

    assert [states[task] for task in ("audit", "train_afresh", "label_more")] == [
        "success",
        "skipped",
        "skipped",
    ]
    (run,) = fraud.registry.runs()
    assert (run.info.status, run.data.tags["labelshift.audit"]) == ("FINISHED", "confirmed")
    assert run.data.metrics["audit/prevalence/1"] == SHIFTED
    error = abs(run.data.metrics["prevalence/1"] - SHIFTED)
    assert run.data.metrics["audit/max_absolute_error"] == pytest.approx(error)


def test_late_labels_mend_a_model_whose_scores_have_not_moved(registry, run_dag):
    fraud = Fraud(registry, name="fraud-late-labels")
    days = Days(fraud)
    for day in (1, 2, 3):
        days.label(day, unseen_fraud(2000, 10 * day))
    # Its chargebacks have not come in yet.
    days.label(30, quiet(2000, 7).assign(is_fraud=0))
    fraud.batch(SOURCE, path=f"incoming/{day_of(34)}/part.parquet")

    result = run_dag(example_dag("late_labels"), day=34)

    assert result.succeeded() == MEASURING | {"retrain", "promote", "done"}
    gate = result.xcom("promote")
    assert (gate["batch_id"][:10], gate["verdict"], gate["basis"]) == (str(day_of(34)), "stable", "labels")
    assert gate["best_prevalence"][1] > SOURCE + 0.1
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
    assert days.true_loss(unseen_fraud, "2") < 0.9 * days.true_loss(unseen_fraud, "1")


def test_a_model_from_the_users_own_task_is_promoted_and_remembered(registry, run_dag):
    fraud = Fraud(registry, name="fraud-own-training")
    for day in (1, 2):
        fraud.batch(SHIFTED, path=f"incoming/2026-01-0{day}/part.parquet")

    first = run_dag(example_dag("own_training"), day=1)

    assert first.succeeded() == MEASURING | {"train", "promote"}
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    assert fraud.true_loss("2", SHIFTED) < 0.85 * fraud.true_loss("1", SHIFTED)

    second = run_dag(example_dag("own_training"), day=2)

    assert second.succeeded() == MEASURING
    assert second.xcom("test_shift")["verdict"] == "stable"
    assert [run.info.status for run in fraud.registry.runs()] == ["FINISHED", "FINISHED"]


def test_a_backfill_of_a_gate_mapped_over_two_models_corrects_the_one_that_shifted(registry, run_dag):
    models = {}
    for region, share in {"north": SOURCE, "south": SHIFTED}.items():
        models[region] = Fraud(registry, name=f"fraud-{region}", folder=registry.folder / "data" / region)
        models[region].batch(SOURCE, path="incoming/2026-01-01/part.parquet")
        models[region].batch(share, path="incoming/2026-01-02/part.parquet")

    quiet, result = (run_dag(example_dag("mapped_models"), day=day) for day in (1, 2))

    assert [quiet.xcom(("done", index))["verdict"] for index in (0, 1)] == ["stable", "stable"]
    assert result.state == "success"
    arms = {(task, index) for task, index in result.succeeded() if task not in MEASURING}
    assert arms == {("keep", 0), ("done", 0), ("retrain", 1), ("promote", 1), ("done", 1)}
    assert [result.xcom(("done", index)).get("outcome") for index in (0, 1)] == [None, "promoted"]
    shown = {(key[1], result.instances[key].rendered_map_index) for key in result.succeeded()}
    assert shown == {(0, "fraud-north"), (1, "fraud-south")}
    assert models["north"].versions == ["1"]
    assert models["south"].aliases == {"champion": "2", "champion-previous": "1"}


@pytest.mark.parametrize("name", sorted(file.stem for file in EXAMPLES.glob("*.py")))
def test_each_example_explains_itself_in_the_ui_and_runs_one_batch_at_a_time(name):
    dag = example_dag(name)

    assert (bool(dag.doc_md), dag.max_active_runs) == (True, 1)


def test_no_two_examples_share_an_alias():
    uris = [uri for file in EXAMPLES.glob("*.py") for uri in re.findall(r'"(models:/.*?)"', file.read_text())]

    assert len(set(uris)) == len(uris) == len(list(EXAMPLES.glob("*.py")))
