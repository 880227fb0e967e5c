"""Files in an MLflow run as a source, and a gate's sources as its run's inputs."""

import json

import pandas as pd
import pytest

from airflow_labelshift import Files, LateLabels
from airflow_labelshift.errors import ConfigurationError, NoFilesError, TrackingUnavailableError
from airflow_labelshift.hooks.sources import open_destination, open_source
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import SHIFTED
from tests.support.gate_dags import gate_dag
from tests.support.mlflow_server import free_port
from tests.support.tables import read_table

ROWS = pd.DataFrame({"x": [0.5, 2.0]})


def logged(registry, folder):
    """Log a folder as `data` in a new run, and return its path there."""
    run_id = registry.client.create_run(
        registry.client.get_experiment_by_name("training").experiment_id
    ).info.run_id
    with connect(Endpoint(tracking_uri=registry.uri)) as session:
        session.client.log_artifacts(run_id, str(folder), "data")
    return f"runs:/{run_id}/data"


def read(uri, path):
    with connect(Endpoint(tracking_uri=uri)):
        return read_table(open_source(path, role="target"))["x"].tolist()


@pytest.mark.parametrize("where", ["fraud", pytest.param("served_fraud", marks=pytest.mark.slow)])
def test_a_file_a_folder_and_a_glob(request, where, tmp_path):
    registry = request.getfixturevalue(where).registry
    (days := tmp_path / "rows" / "days").mkdir(parents=True)
    ROWS.to_csv(days.parent / "all.csv.gz", index=False)
    ROWS.to_json(days.parent / "all.jsonl", orient="records", lines=True)
    for day in (1, 2):
        (ROWS * day).to_parquet(days / f"{day}.parquet")
    data = logged(registry, days.parent)

    for path in ("all.csv.gz", "all.jsonl", "days/1.parquet", "*/1.*"):
        assert read(registry.uri, f"{data}/{path}") == [0.5, 2]
    assert read(registry.uri, f"{data}/days/") == [0.5, 2, 1, 4]
    for path in (f"{data}/absent.csv", "runs:/0123456789abcdef0123456789abcdef/all.csv"):
        with pytest.raises(NoFilesError, match=f"No file matches {path}"):
            read(registry.uri, path)


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("fraud", ["export #2", "a?b", "a%41", "aA", "50% é+[1];", "in #3/a", "in?/a", "at=00%3A00/a"]),
        # A server's client decodes each name as it uploads it, and cannot store a #.
        pytest.param(
            "served_fraud", ["a%3Fb", "50% é+[1]", "in%3Fx/a", "at=00%3A00/a"], marks=pytest.mark.slow
        ),
    ],
)
def test_any_name_that_mlflow_stores_is_read(request, where, names, tmp_path):
    registry = request.getfixturevalue(where).registry
    for number, name in enumerate(names):
        (file := tmp_path / "rows" / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"x\n{number}\n")

    assert sorted(read(registry.uri, logged(registry, tmp_path / "rows"))) == list(range(len(names)))


def test_an_outage_is_not_taken_for_a_missing_file(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(TrackingUnavailableError):
        read(f"http://127.0.0.1:{free_port()}", "runs:/0123/all.csv")


def test_a_run_takes_no_connection_and_no_rows():
    with pytest.raises(ConfigurationError, match="from the gate's own MLflow"):
        open_source(Files("runs:/0123/all.csv", conn_id="lake"), role="target")
    with pytest.raises(ConfigurationError, match="no rows are written"):
        open_destination("runs:/0123/asked.csv", role="destination")


@pytest.mark.versions
def test_a_gate_reads_its_training_run_and_names_its_inputs_once(fraud, run_dag, tmp_path):
    data, target = logged(fraud.registry, fraud.folder), fraud.batch(SHIFTED)
    sources = {"holdout": f"{data}/holdout.parquet", "train": f"{data}/train.parquet"}
    labels = LateLabels(tmp_path / "none yet", batch="day")

    assert run_dag(gate_dag(fraud, target, labels=labels, promote=True, **sources)).state == "success"

    assert fraud.aliases["champion"] == "2"
    inputs = fraud.registry.client.get_run(fraud.registry.runs()[0].info.run_id).inputs.dataset_inputs
    found = [(each.tags[0].value, json.loads(each.dataset.source)["source"]) for each in inputs]
    assert sorted(found) == sorted({**sources, "target": target}.items())
