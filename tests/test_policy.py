import json

import pytest

from airflow_labelshift import LabelShiftError, Policy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"alpha": 5}, "alpha is 5; it must be a number above 0 and below 1"),
        ({"alpha": "0.05"}, "alpha is '0.05'"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"horizon": 0}, "horizon is 0; it must be a whole number, at least 1"),
        ({"min_gain": -0.1}, "min_gain is -0.1"),
        ({"metric": "auc"}, "metric is 'auc'; choose one of"),
        ({"metric": "cost"}, "Pass both metric='cost' and costs"),
        ({"metric": "cost", "costs": [[0, 1]]}, "square"),
        ({"metric": "cost", "costs": [[-1, 1], [1, 0]]}, "Write a benefit as the cost of missing it"),
    ],
)
def test_a_bad_setting_is_refused_as_the_policy_is_built(settings, message):
    with pytest.raises(LabelShiftError, match=message):
        Policy(**settings)


@pytest.mark.parametrize("policy", [Policy(), Policy.paper(), Policy(metric="cost", costs=[[0, 1], [9, 0]])])
def test_a_policy_survives_json(policy):
    assert Policy.from_dict(json.loads(json.dumps(policy.to_dict()))) == policy
