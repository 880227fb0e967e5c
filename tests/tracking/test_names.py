import pytest

from airflow_labelshift.tracking.batch_run import class_keys


@pytest.mark.parametrize(
    "classes",
    [
        ["<=50K", ">50K", "a+b", "..", ""],
        ["Cat", "cat"],
        ["a/b", "a b", "a_b"],
        ["猫", "犬"],
        [0.5, 1.5],
        ["x" * 400],
    ],
)
def test_mlflow_takes_a_distinct_metric_key_for_every_class(registry, classes):
    client = registry.client
    run_id = client.create_run("0").info.run_id

    for key in class_keys(classes):
        client.log_metric(run_id, f"weight/{key}", 1.0)

    assert len({key.casefold() for key in client.get_run(run_id).data.metrics}) == len(classes)


def test_plain_classes_are_their_own_keys():
    assert class_keys([0, 1]) == ["0", "1"]
    assert class_keys(["fraud", "not-fraud"]) == ["fraud", "not-fraud"]
