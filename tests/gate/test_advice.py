"""The backtest's advice, and the strategies that it sets beside the gate."""

from dataclasses import replace

import numpy as np
import pytest

from airflow_labelshift.gate.advice import Settings, advise
from airflow_labelshift.gate.player import Labelling
from tests.support import reports

GIVEN = Settings(promote=True, min_gain=0.01)
QUIET, SHIFTED = ([0.8, 0.2],), ([0.4, 0.6],)


@pytest.fixture(scope="module")
def shifted():
    return reports.backtest([QUIET, *[SHIFTED] * 5], labelling=Labelling())


def with_changes(result, changes):
    """The result, had the gate changed each period's loss by these shares."""
    periods = (
        replace(period, loss={**period.loss, "never": 1.0, "gate": 1 + change})
        for period, change in zip(result.periods, changes, strict=False)
    )
    return replace(result, periods=tuple(periods))


def test_a_lasting_shift_is_worth_the_gate(shifted):
    advice = advise(shifted, GIVEN, pytest.fail)

    assert (advice.adopt, advice.settings) == (True, GIVEN)
    assert advice.later < -0.1
    assert advice.reason.startswith("Adopt the gate. The settings were chosen on the periods before week 3")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ([0] * 6, "No gain here"),
        ([0, 0, 0, 0, -0.01, -0.01], "No gain here"),
        ([0, -0.3, -0.3, 0.01, 0.01, 0.01], r"+1.0%"),
        ([0, -0.3, -0.3], "3 periods with labels"),
    ],
    ids=["nothing", "a trifle", "a gain that does not last", "too short"],
)
def test_otherwise_it_advises_to_monitor_only(shifted, changes, reason):
    advice = advise(with_changes(shifted, changes), GIVEN, pytest.fail)

    assert (advice.adopt, advice.settings.promote) == (False, False)
    assert reason in advice.reason


@pytest.mark.parametrize(
    ("changes", "is_doubted"),
    [
        ([0, -0.05, 0.04, -0.3, 0.1, 0.1], True),
        ([0, 0, 0, 0, 0, -0.3], True),
        ([0, 0, 0, 0, -0.3, -0.28], False),
    ],
    ids=["by luck", "seen once", "whenever a correction served"],
)
def test_a_gain_within_its_own_variation_is_said_to_be(shifted, changes, is_doubted):
    advice = advise(with_changes(shifted, changes), GIVEN, pytest.fail)

    assert (advice.adopt, "it may not last" in advice.reason) == (True, is_doubted)


def test_settings_are_chosen_on_the_earlier_periods_alone(shifted):
    def replay_with(settings):
        is_confirmed = settings.promote == "confirmed"
        return with_changes(shifted, [0, 0, 0, *[-0.05] * 3] if is_confirmed else [0, 0, 0.01, *[-0.5] * 3])

    advice = advise(with_changes(shifted, [0, 0.1, 0.1, *[-0.9] * 3]), GIVEN, replay_with)

    assert (advice.adopt, advice.settings.promote) == (True, "confirmed")
    assert advice.later == pytest.approx(-0.05)
    assert "Your settings, which the tables show, did harm" in advice.reason


def test_retuning_waits_for_the_labels_as_the_gate_does(shifted):
    losses = {name: np.array([each.loss[name] for each in shifted.periods]) for name in shifted.loss}

    assert losses["retuned"][:2].tolist() == losses["never"][:2].tolist()
    assert losses["retuned"][2] == pytest.approx(losses["never"][2], rel=0.1)  # Fitted to the quiet period.
    assert losses["retuned"][3:] == pytest.approx(losses["best"][3:], rel=0.02)
    assert (losses["best"] <= losses["gate"] + 1e-3).all()


def test_recall_is_pooled_over_the_rows():
    result = reports.backtest([([0.98, 0.02],), ([0.98, 0.02],), ([0.98, 0.02],), SHIFTED])
    positives = np.array([each.rows * each.true_prevalence[1] for each in result.periods])
    recalls = np.array([each.measured["recall"] for each in result.periods])

    assert result.pooled("gate", 1)["recall"] == pytest.approx(recalls @ positives / positives.sum())
