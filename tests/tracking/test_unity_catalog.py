"""The whole loop on a registry with Unity Catalog's rules."""

import json

import pytest
from mlflow import MlflowClient

from airflow_labelshift.errors import TrackingError
from airflow_labelshift.hooks.mlflow import find_endpoint
from airflow_labelshift.steps.status import read_gates
from airflow_labelshift.tracking.endpoint import Endpoint
from airflow_labelshift.tracking.registry import watched_models
from airflow_labelshift.tracking.session import connect
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.gate_dags import gate_dag
from tests.support.gate_steps import run_gate
from tests.support.unity_catalog import UnityCatalog, install

NAME = "main.ml.fraud"


@pytest.fixture
def catalog(request, registry, monkeypatch):
    """A model in the catalog. The fixture's own client still sees the database as it is."""
    store = UnityCatalog(registry.uri, registry.scratch(), strictest=getattr(request, "param", False))
    fraud = Fraud(registry, name=NAME)
    uri = install(store, monkeypatch)
    connection = {"conn_type": "mlflow", "host": registry.uri, "extra": {"registry_uri": uri}}
    monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", json.dumps(connection))
    fraud.endpoint = Endpoint(tracking_uri=registry.uri, registry_uri=uri)
    return fraud


@pytest.mark.versions
@pytest.mark.parametrize("catalog", [False, True], ids=["documented", "strictest"], indirect=True)
def test_a_promotion_an_owner_and_a_rollback_are_kept_within_its_rules(catalog):
    def run(day, share, **options):
        return run_gate(catalog, share, day, adjust=True, endpoint=catalog.endpoint, **options).result

    assert run(1, SHIFTED, gate_id="dag.gate")["outcome"] == "promoted"
    assert catalog.registry.client.get_model_version(NAME, "2").tags["labelshift_state"] == "promoted"
    assert run(2, SHIFTED, gate_id="dag.gate")["verdict"] == "stable"
    assert "'dag.gate' owns the alias" in run(3, SOURCE, gate_id="other")["reason"]
    catalog.move("1")
    catalog.registry.experiment = "another"
    assert "rolled back version 2" in run(4, SHIFTED, gate_id="dag.gate")["reason"]


@pytest.mark.parametrize(("catalog", "joint"), [(False, "-"), (True, "_")], indirect=["catalog"])
def test_a_dag_refits_and_leaves_a_challenger_whatever_the_case_of_the_alias(catalog, run_dag, joint):
    uri = f"models:/{NAME}@Champion"

    assert run_dag(gate_dag(catalog, catalog.batch(SHIFTED), model_uri=uri)).state == "success"

    assert catalog.aliases == {"champion": "1", f"champion{joint}challenger": "2"}
    assert catalog.true_loss("2", SHIFTED) < 0.85 * catalog.true_loss("1", SHIFTED)

    with connect(catalog.endpoint) as session:
        (gate,) = read_gates(session)
    assert (gate.serving_version, gate.challenger_version) == ("1", "2")

    catalog.move("2")
    result = run_gate(
        catalog,
        SOURCE,
        2,
        model_uri=uri,
        gate_id=catalog.registry.runs()[0].data.tags["labelshift.gate_id"],
        endpoint=catalog.endpoint,
    ).result

    assert result["outcome"] == "promoted"
    assert catalog.aliases == {"champion": "1", f"champion{joint}previous": "2"}


def test_the_aliases_of_many_models_are_found_though_its_listing_has_none(catalog):
    with connect(catalog.endpoint) as session:
        models = watched_models(session, {NAME, *(f"main.ml.gone_{number}" for number in range(9))})

    assert {name: model.aliases for name, model in models.items()} == {NAME: {"champion": "1"}}


def test_a_stage_is_refused(catalog):
    with pytest.raises(TrackingError, match=f"has no stages.*models:/{NAME}@champion"):
        run_gate(catalog, SOURCE, 1, model_uri=f"models:/{NAME}/Production", endpoint=catalog.endpoint)


@pytest.mark.parametrize("profile", ["", "://risk"])
def test_the_registry_of_a_databricks_workspace_is_its_catalog(profile, monkeypatch):
    monkeypatch.setattr(MlflowClient, "__init__", lambda *_: None)  # It would look for the workspace.
    monkeypatch.setenv(
        "AIRFLOW_CONN_WORKSPACE", json.dumps({"conn_type": "mlflow", "host": f"databricks{profile}"})
    )

    with connect(find_endpoint("workspace")) as session:
        assert session.endpoint.tracking_uri == f"databricks{profile}"
        assert session.endpoint.registry_uri == f"databricks-uc{profile}"
