"""Whole DAG runs for models that this worker cannot load."""

import sys

import pandas as pd
import pytest

from airflow_labelshift.errors import ConfigurationError
from tests.support import own_python
from tests.support.classifiers import save_function
from tests.support.fraud import LABEL, SHIFTED, SOURCE, draw, ignoring_the_weights
from tests.support.gate_dags import failure_of, gate_dag
from tests.support.shell import labelshift

ROWS = draw(2000, SHIFTED, seed=9).drop(columns=LABEL)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LABELSHIFT_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


def register(fraud, tmp_path, script, version, *requirements):
    python = own_python.create(tmp_path / "venv", version, *requirements)
    folder = own_python.save(python, script, pd.read_parquet(fraud.train), tmp_path / "old", requirements)
    assert fraud.registry.register_folder(fraud.name, folder) == "2"
    return python


def promote(run_dag, fraud, python, **options):
    shifted = run_dag(gate_dag(fraud, fraud.batch(SHIFTED), promote=True, gate_id="gate", **options), day=1)
    assert shifted.state == "success"
    assert shifted.xcom("promote")["outcome"] == "promoted"
    before, after = (
        own_python.share_flagged(python, fraud.registry.model_folder(fraud.name, version), ROWS)
        for version in ("2", fraud.aliases["champion"])
    )
    assert before < 0.45 < 0.55 < after


@pytest.mark.slow
def test_a_pipeline_of_scikit_learn_1_3_is_refitted_in_an_environment_built_for_it(
    run_dag, fraud, tmp_path, cache
):
    python = register(fraud, tmp_path, own_python.BOOSTED_PIPELINE, *own_python.OLD_SKLEARN)
    message = failure_of(run_dag(gate_dag(fraud, fraud.batch(SHIFTED)), day=0), "confusion_matrix")
    assert "saved with scikit-learn 1.3.2, but this worker has 1." in message
    assert "environment='model'" in message

    promote(run_dag, fraud, python, environment="model")
    run_dag(gate_dag(fraud, fraud.batch(SOURCE), promote=True, gate_id="gate", environment="model"), day=2)

    assert fraud.aliases == {"champion": "2", "champion-previous": "3"}
    # The correction has its parent's requirements, and so its environment.
    assert len(list(cache.glob("environments/python3.10-*/bin"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("correction", ["retrain", "adjust"])
def test_lightgbm_on_python_3_9_needs_no_lightgbm_on_the_worker(
    run_dag, fraud, tmp_path, monkeypatch, correction
):
    python = register(fraud, tmp_path, own_python.LIGHTGBM, *own_python.OLD_LIGHTGBM)
    for name in ["lightgbm", *(name for name in sys.modules if name.startswith("lightgbm."))]:
        monkeypatch.setitem(sys.modules, name, None)
    options = {"train": None, "shards": 2} if correction == "adjust" else {}

    promote(run_dag, fraud, python, environment=python, correction=correction, **options)


@pytest.mark.slow
def test_an_old_pipeline_is_adjusted_and_checked_from_the_command_line(run_dag, fraud, tmp_path):
    python = register(fraud, tmp_path, own_python.BOOSTED_PIPELINE, *own_python.OLD_SKLEARN)
    files = f"--holdout {fraud.holdout} --target {fraud.batch(SHIFTED)} --label {LABEL}"

    answer = labelshift(f"check --model {tmp_path / 'old'} --environment {python} {files} --json")

    assert answer.json["prevalence"][1] == pytest.approx(SHIFTED, abs=0.05)
    promote(run_dag, fraud, python, environment=python, correction="adjust", train=None)


def test_a_model_that_cannot_be_refitted_there_is_refused_before_any_verdict(run_dag, fraud, tmp_path):
    save_function(lambda frame: 1 / (1 + 2.7 ** (2 - frame["amount"].to_numpy())), tmp_path / "own")
    fraud.registry.register_folder(fraud.name, tmp_path / "own")

    result = run_dag(gate_dag(fraud, fraud.batch(SOURCE), environment=sys.executable))

    assert "cannot be refitted. Use correction='adjust'" in failure_of(result, "confusion_matrix")


def test_a_training_function_cannot_follow_the_model_there(fraud):
    with pytest.raises(ConfigurationError, match="train_fn runs on the worker"):
        gate_dag(fraud, "batch.parquet", environment="model", train_fn=ignoring_the_weights)
