import numpy as np
import pytest
from sklearn.metrics import log_loss

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.gate.backtest import replay
from airflow_labelshift.gate.player import Labelling, Period, Player
from airflow_labelshift.report.backtest import conclusion
from airflow_labelshift.stats.predictions import Measurement, as_predictions
from tests.support import reports
from tests.support.watching import SHIFTED, SOURCE, Watched


def test_a_correction_serves_from_the_next_period():
    watched = Watched()
    holdout, drawn = watched.monitor.holdout, [watched.draw(mix) for mix in (SOURCE, SHIFTED, SHIFTED)]
    periods = [
        Period(str(n), y, as_predictions(Measurement((0, 1)), scores=s)) for n, (y, s) in enumerate(drawn)
    ]

    result = replay(holdout, periods, policy=Policy())

    _, first, second = result.periods
    labels, scores = drawn[2]
    adjusted = scores * first.prevalence / holdout.shares
    assert first.loss["gate"] == first.loss["never"] == pytest.approx(log_loss(*drawn[1]))
    assert second.loss["gate"] == pytest.approx(log_loss(labels, adjusted / adjusted.sum(axis=1)[:, None]))
    assert result.loss["never"] == pytest.approx(np.mean([log_loss(*period) for period in drawn]))
    assert result.corrections == {"gate": 1, "paper": 1}  # The recipe's second candidate does not win.
    assert "would have helped" in conclusion(result)


@pytest.fixture
def lessons(monkeypatch):
    """For each call of `learn`: how many periods had been checked, which it is about, and its scores."""
    calls, learn = [], Monitor.learn

    def spy(self, batch_id, y_true, predictions, **options):
        checked = [record.batch_id for record in self.history]
        calls.append((len(checked), checked.index(batch_id), predictions))
        return learn(self, batch_id, y_true, predictions, **options)

    monkeypatch.setattr(Monitor, "learn", spy)
    return calls


@pytest.mark.parametrize(
    ("labelling", "expected"),
    [(None, []), (Labelling(), [(1, 0), (2, 1), (3, 2)]), (Labelling(delay=3), [(3, 0)])],
)
def test_labels_come_just_before_the_check_that_their_delay_names(lessons, labelling, expected):
    reports.backtest([(SOURCE,)] * 4, name="one name", labelling=labelling)

    assert [call[:2] for call in lessons] == expected


def test_a_sample_is_random_and_the_same_every_time(lessons):
    story = [(SOURCE,), (SOURCE, None, 100), (SOURCE,)]  # The rows are in the order of their labels.

    result, _ = (reports.backtest(story, labelling=Labelling(per_period=300)) for _ in range(2))

    first, small, again, _ = (call[2] for call in lessons)
    assert (len(first), len(small)) == (300, 100)
    assert first[:, 1].mean() == pytest.approx(SOURCE[1], abs=0.05)
    assert np.array_equal(first, again)
    assert result.periods[0].true_prevalence.tolist() == list(SOURCE)


def test_labels_mend_what_the_scores_cannot_show():
    story = [(SOURCE, reports.more_positives)] * 8

    blind, taught = reports.backtest(story), reports.backtest(story, labelling=Labelling())

    last = taught.periods[-1]
    assert blind.corrections["gate"] == 0
    assert {period.basis for period in taught.periods if period.promoted} == {"labels"}
    assert taught.change() < -0.1
    assert last.measured["loss"] == pytest.approx(last.loss["gate"])
    assert last.base_measured["loss"] == pytest.approx(last.loss["never"])
    assert taught.loss["paper"] == blind.loss["paper"]


def test_a_confirmed_correction_serves_only_once_labels_bear_it_out():
    story = [(SOURCE,), *[(SHIFTED,)] * 6]

    result = reports.backtest(story, labelling=Labelling(delay=2, confirms=True))

    asked, (promoted, *_) = result.periods[1], [at for at, p in enumerate(result.periods) if p.promoted]
    assert (asked.action, asked.basis, asked.promoted) == ("retrain", "scores", False)
    assert (promoted >= 3, result.periods[promoted].basis) == (True, "labels")
    is_corrected = [period.loss["gate"] < period.loss["never"] for period in result.periods]
    assert is_corrected == [at > promoted for at in range(7)]
    assert result.corrections["gate"] < sum(period.action == "retrain" for period in result.periods)


def test_a_renewal_or_a_trial_is_given_no_label_that_has_yet_to_come():
    rng = np.random.default_rng(0)
    scores = rng.beta(1, 4, 2000)
    labels = (rng.random(2000) < scores).astype(int)
    waits = np.where(labels == 1, rng.integers(0, 2, 2000), np.inf)
    player = Player(Monitor(labels, scores), Labelling(default=0, is_dated=True))

    for at in range(2):
        player.play(at, Period("", labels, as_predictions(Measurement((0, 1)), scores=scores), waits=waits))

    assert player.known[0].tolist() == np.flatnonzero(waits != 1).tolist()
