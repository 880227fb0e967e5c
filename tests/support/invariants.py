"""What must hold after any fault and a retry."""

from tests.support.fraud import SHIFTED, draw


def assert_alias_is_whole(fraud):
    features = draw(10, SHIFTED, seed=0).iloc[:, :2]
    assert fraud.registry.load(fraud.name, fraud.aliases["champion"]).predict_proba(features).shape == (10, 2)


def assert_promoted_once(fraud):
    (run,) = fraud.registry.runs()
    assert (run.info.status, run.data.tags["labelshift.outcome"]) == ("FINISHED", "promoted")
    assert "labelshift.failed_task" not in run.data.tags
    assert len(fraud.registry.document(run, "history")["batches"]) == 1
    assert fraud.versions == ["1", "2"]
    assert fraud.aliases == {"champion": "2", "champion-previous": "1"}
    assert fraud.registry.client.get_model_version(fraud.name, "2").tags["labelshift.state"] == "promoted"
    assert_alias_is_whole(fraud)
