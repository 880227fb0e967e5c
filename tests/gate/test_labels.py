"""What late labels do to a `Monitor`."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, recall_score

from airflow_labelshift import LabelShiftError, Monitor, Policy
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.stats.losses import reweight_scores
from tests.support.rules import guards
from tests.support.watching import SHIFTED, SOURCE, Watched, answer


class Stream(Watched):
    """Each step checks a batch, after the labels of the one before have come."""

    def __init__(self, *arguments, labels=None, **options):
        super().__init__(*arguments, **options)
        self.most, self.batches, self.answers = labels, [], []

    def step(self, batch, *, adopt=True):
        if self.batches and self.most != 0:
            self.monitor.learn(len(self.batches) - 1, *(part[: self.most] for part in self.batches[-1]))
        self.answers.append(self.monitor.check(batch[1], batch_id=len(self.batches)))
        self.batches.append(batch)
        if adopt and self.answers[-1].action == "retrain":
            self.monitor.adopt(self.answers[-1])
        return self.answers[-1]

    def biased(self, factor, mix=None, rows=3000):
        """The scores are as ever, but the true odds are `factor` times what they say."""
        scores = self.draw(mix or self.source, rows)[1]
        return (self.rng.random(rows) < reweight_scores(scores, np.array([1, factor]))[:, 1]).astype(
            int
        ), scores

    def flattened(self, rows=3000, *, informative=True):
        """A population in which the model is less sure, and rightly so, or else in which it knows nothing."""
        scores = softmax(np.log(self.draw(self.source, rows)[1]) * 0.5 + [0, -1.8], axis=1)
        chances = scores[:, 1] if informative else 0.5
        return (self.rng.random(rows) < chances).astype(int), scores

    @property
    def odds(self):
        weights = self.monitor.serving_prevalence / self.monitor.holdout.source_prevalence
        return weights[1] / weights[0]

    @property
    def moves(self):
        return [at for at, each in enumerate(self.answers) if each.action == "retrain"]


def test_without_labels_the_best_estimate_is_the_estimate():
    assessment = Watched().check(SHIFTED)

    assert (assessment.best_estimate, assessment.basis, assessment.assumption) == (
        assessment.estimate,
        "scores",
        None,
    )


@guards("learnt weights")
def test_a_lasting_change_that_only_labels_show_is_followed_in_part_and_then_in_full():
    stream = Stream()

    stream.step(stream.biased(6))
    first = stream.step(stream.biased(6))
    at_first = stream.odds
    for _ in range(10):
        last = stream.step(stream.biased(6))

    assert (*answer(first), first.basis) == ("stable", "retrain", "labels")
    assert 1.5 < at_first < 3.5 < 4.5 < stream.odds < 7
    assert len(stream.moves) <= 4
    truth = stream.batches[-1][0].mean()
    assert last.best_estimate.prevalence_low[1] < truth < last.best_estimate.prevalence_high[1] < truth + 0.2
    assert last.estimate.prevalence[1] < 0.25
    assert "Of 11 labelled batches, label shift held on 0 and failed on 11" in last.reason


def test_a_finding_reaches_the_expected_figures_of_every_later_run():
    stream = Stream()
    stream.step(stream.biased(8))
    stream.step(stream.biased(8), adopt=False)
    stream.most = 0

    later = stream.step(stream.biased(8), adopt=False)

    labels, scores = stream.batches[0]
    assert later.serving.recall == pytest.approx(recall_score(labels, scores.argmax(axis=1)), abs=0.01)


def test_a_swing_that_does_not_last_is_not_chased():
    stream = Stream()

    for at in range(20):
        stream.step(stream.biased(5 if at % 4 < 2 else 0.2))

    assert max(stream.moves) < 8
    assert stream.odds == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("labels", [None, 60])
def test_a_quiet_year_has_no_move_and_no_call(labels):
    stream = Stream((0.95, 0.05), labels=labels)

    assert {stream.step(stream.draw(stream.source, 1000)).action for _ in range(40)} == {"keep"}


@guards("since the shift")
def test_labels_from_before_a_label_shift_neither_delay_nor_undo_its_correction():
    mixes, runs = [SOURCE] * 6 + [SHIFTED] * 6 + [SOURCE] * 6, []
    for labels in (0, None):
        runs.append(stream := Stream(labels=labels))
        for mix in mixes:
            stream.step(stream.draw(mix))

    assert runs[0].moves == runs[1].moves == [6, 12]
    assert runs[1].answers[6].best_estimate.prevalence[1] == pytest.approx(SHIFTED[1], abs=0.06)


@pytest.mark.parametrize("waits", [False, True])
def test_labels_that_come_later_than_the_horizon_do_not_judge_a_shift_that_followed_them(waits):
    watched, batches, actions = Watched(policy=Policy(horizon=4)), [], []
    for day in range(19):
        batches.append(watched.draw(SOURCE if day < 8 else SHIFTED))
        if day >= 10:
            watched.monitor.learn(day - 10, *batches[day - 10], batch_time=day - 10)
        assessment = watched.monitor.check(batches[day][1], batch_id=day, batch_time=day)
        actions += [day] * (assessment.action == "retrain")
        if day == 8:
            watched.monitor.hold(assessment, because="unconfirmed") if waits else watched.monitor.adopt(
                assessment
            )

    assert actions == ([8, 18] if waits else [8])


@guards("overruled")
def test_scores_that_have_misled_are_overruled():
    stream, odds = Stream(), (SHIFTED[1] / SHIFTED[0]) / (SOURCE[1] / SOURCE[0])
    assert stream.step(stream.biased(1 / odds * 7, SHIFTED)).basis == "scores"

    withdrawn = stream.step(stream.biased(1 / odds * 7, SHIFTED))
    again = stream.step(stream.biased(1 / odds * 7, SHIFTED))

    assert (withdrawn.action, withdrawn.returns_to_base, "does harm" in withdrawn.reason) == (
        "retrain",
        True,
        True,
    )
    assert (*answer(again), again.basis, stream.odds) == ("label_shift", "keep", "labels", 1)


def test_the_bases_own_offset_is_never_mended():
    stream = Stream()
    rebalanced = np.array([1, 4.0])
    stream.monitor = Monitor(stream.labels, reweight_scores(stream.scores, rebalanced))

    for _ in range(5):
        labels, scores = stream.draw(SOURCE)
        stream.step((labels, reweight_scores(scores, rebalanced)))

    assert stream.moves == []


@guards("two trials")
def test_a_few_labels_a_batch_add_up():
    stream = Stream(labels=13)

    for _ in range(15):
        stream.step(stream.biased(8, rows=500))

    assert stream.moves
    assert stream.moves[0] > 1
    assert stream.odds > 2


def test_a_model_too_weak_for_an_estimate_works_from_labels():
    stream = Stream(margin=0.1, rows=500)

    answers = [answer(stream.step(stream.draw(SHIFTED))) for _ in range(8)]

    assert answers[:2] == [("inconclusive", "investigate"), ("inconclusive", "retrain")]
    assert {action for _, action in answers[2:]} <= {"keep", "retrain"}
    assert stream.monitor.serving_prevalence[1] == pytest.approx(SHIFTED[1], abs=0.1)


def test_a_model_that_gives_only_labels_learns_too():
    watched = Watched()
    monitor = Monitor(watched.labels, watched.scores.argmax(axis=1))
    labels, scores = watched.draw(SOURCE)
    labels[:1500] = 1
    monitor.learn("history", labels, scores.argmax(axis=1))

    assessment = monitor.check(watched.draw(SOURCE)[1].argmax(axis=1))

    assert (assessment.action, assessment.correction_weights[1] > 1.5) == ("retrain", True)


@guards("harmless lack of fit")
def test_a_lasting_misfit_that_labels_show_to_be_harmless_stops_calling_but_a_new_one_calls():
    stream = Stream()

    answers = [answer(stream.step(stream.flattened())) for _ in range(3)]

    assert answers == [("other_shift", "investigate"), ("other_shift", "keep"), ("other_shift", "keep")]
    assert stream.check_broken().action == "investigate"


def test_a_misfit_that_does_harm_goes_on_calling():
    stream = Stream()

    actions = [stream.step(stream.flattened(informative=False)).action for _ in range(10)]

    assert "keep" not in actions


@guards("standing lack of fit")
def test_a_lack_of_fit_that_is_the_usual_state_stops_calling_but_one_that_began_later_does_not():
    def calls(fitting):
        stream = Stream(margin=1.8)
        for at in range(fitting + 9):
            labels, scores = stream.draw(SOURCE)
            if at >= fitting:  # The model still ranks the rows, but much less well.
                scores = softmax(np.log(scores) * 0.5 + stream.rng.normal(size=scores.shape), axis=1)
            stream.step((labels, scores))
        return [each.action == "investigate" for each in stream.answers[-3:]]

    assert (calls(0), calls(4)) == ([False] * 3, [True] * 3)


@guards("new fault")
def test_a_fault_that_has_just_begun_calls_a_person_whatever_the_labels_ask():
    stream = Stream()
    stream.step(stream.biased(6))
    stream.monitor.learn(0, *stream.batches[0])

    assert answer(stream.check_broken()) == ("other_shift", "investigate")


def test_decay_that_no_weights_can_mend_is_told_once():
    stream = Stream(margin=1.8)

    for _ in range(8):
        labels, scores = stream.draw(SOURCE)
        stream.step((stream.rng.permutation(labels), scores))

    calls = [each for each in stream.answers if each.action == "investigate"]
    assert [("has decayed" in each.reason, each.basis) for each in calls] == [(True, "labels")]


@guards("decay")
def test_a_model_that_has_lost_half_its_skill_is_said_to_have_decayed():
    stream = Stream(margin=1.8)

    for _ in range(4):
        labels, scores = stream.draw(SOURCE)
        stream.step((np.where(np.arange(len(labels)) % 2, labels, stream.rng.permutation(labels)), scores))

    assert [each.reason.startswith("The labels show that") for each in stream.answers].count(True) == 1


@guards("weak model")
def test_nobody_is_called_about_a_weak_model_that_has_labels_from_the_start():
    watched = Watched(margin=0.02, rows=5000)
    for at in range(2):
        watched.monitor.learn(f"old {at}", *watched.draw(SOURCE))

    found = watched.check(SOURCE)

    assert answer(found) == ("inconclusive", "keep")
    assert "too weak for a label-free estimate" in found.reason


@pytest.mark.parametrize("because", ["waiting", "declined"])
def test_a_correction_from_labels_that_is_held_is_not_built_again(because):
    stream = Stream()
    for _ in range(6):
        assessment = stream.step(stream.biased(3), adopt=False)
    stream.monitor.hold(assessment, because=because)

    assert [stream.step(stream.biased(3), adopt=False).action for _ in range(3)] == ["keep"] * 3
    assert "was made for this mix" in stream.answers[-1].reason


def test_an_unconfirmed_correction_is_asked_for_again_only_when_enough_labels_bear_it_out():
    stream = Stream(labels=2)
    first = stream.step(stream.draw(SHIFTED), adopt=False)
    stream.monitor.hold(first, because="unconfirmed")
    assert stream.step(stream.draw(SHIFTED)).action == "keep"
    stream.most = 200

    confirmed = stream.step(stream.draw(SHIFTED))

    assert (confirmed.action, confirmed.basis) == ("retrain", "labels")
    assert stream.monitor.serving_prevalence == pytest.approx(first.estimate.prevalence)


def test_labels_without_a_row_of_a_rare_class_do_not_condemn_its_correction():
    stream = Stream((0.995, 0.005), rows=30_000, margin=2, labels=0)
    assert stream.step(stream.draw((0.98, 0.02), 30_000)).action == "retrain"
    labels, scores = stream.batches[0]
    genuine = np.flatnonzero(labels == 0)[:60]
    stream.monitor.learn(0, labels[genuine], scores[genuine])

    assert stream.step(stream.draw((0.98, 0.02), 30_000)).action == "keep"


def test_positives_that_settle_first_never_pass_for_the_mix():
    stream = Stream(labels=0)
    labels, scores = stream.draw(SOURCE)
    stream.step((labels, scores))
    is_settled = stream.rng.random(len(labels)) < np.where(labels, 0.9, 0.3)

    audit = stream.monitor.learn(0, np.where(is_settled, labels, np.nan), scores)

    assert (audit.outcome, audit.true_prevalence, "recall" in audit.measured) == (
        "unrepresentative",
        None,
        False,
    )
    assert stream.step(stream.draw(SOURCE)).best_estimate.prevalence[1] == pytest.approx(0.2, abs=0.04)


@guards("fair together")
def test_a_slight_unfairness_that_each_batch_hides_shows_in_all_together():
    stream, outcomes = Stream(labels=0, margin=0.6), []
    for at in range(16):
        labels, scores = stream.draw(SOURCE)
        stream.step((labels, scores))
        rows = np.flatnonzero(stream.rng.random(len(labels)) < np.where(labels, 0.1, 0.04))
        outcomes.append(stream.monitor.learn(at, labels[rows], scores[rows]).outcome)

    assert outcomes.count("unrepresentative") < 12
    assert "are not used" in stream.step(stream.draw(SOURCE)).reason


def test_labels_of_later_batches_are_not_seen_by_a_backfill():
    stream = Stream()
    for day in (5, 6):
        stream.monitor.learn(f"2026-01-0{day}", *stream.biased(6), batch_time=f"2026-01-0{day}")

    assert stream.check(SOURCE, batch_time="2026-01-02").assumption is None
    assert stream.check(SOURCE, batch_time="2026-01-07").action == "retrain"


def test_revised_labels_replace_the_earlier_ones_whatever_the_ids_spelling():
    stream = Stream()
    labels, scores = stream.draw(SOURCE)
    stream.monitor.check(scores, batch_id="2009-11-01T00:00:00+00:00")
    stream.monitor.learn("2009-11-01", 1 - labels, scores)

    audit = stream.monitor.learn(pd.Timestamp("2009-11-01"), pd.array(labels, dtype="Int64"), scores)

    assert audit.measured["loss"] == pytest.approx(log_loss(labels, scores))
    assert "Of 1 labelled batch, label shift held on 1" in stream.check(SOURCE).reason


def test_what_is_kept_of_the_labels_is_bounded():
    stream = Stream(policy=Policy(horizon=30))
    for at in range(40):
        stream.monitor.learn(at, *stream.draw(SOURCE, 1500))

    kept = stream.monitor._gate.store.labelled()

    assert len(kept) == 30
    assert sum(len(batch.rows.labels) for batch in kept if batch.rows) <= KEPT_BATCHES * 1000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_true": [0, 1]}, "2 labels but 100 predictions"),
        ({"y_true": [7] * 100}, "hold .*7.*, but the classes are"),
        ({"sampling_probability": np.zeros(100)}, "sampling_probability is 0 in 100 labelled"),
        ({"sampling_probability": 20}, "above 0 and at most 1"),
        ({"sampling_probability": [0.5, 0.5]}, "one for each of the 100 rows"),
    ],
)
def test_bad_labels_are_explained(change, message):
    watched = Watched()
    labels, scores = watched.draw(SOURCE, 100)

    with pytest.raises(LabelShiftError, match=message):
        watched.monitor.learn("a", **{"y_true": labels, "predictions": scores, **change})


def late(stream, batches, delay):
    """The action on each batch, with labels that come `delay` batches late."""
    actions = []
    for at, (_, scores) in enumerate(batches):
        if at >= delay:
            stream.monitor.learn(at - delay, *batches[at - delay])
        assessment = stream.monitor.check(scores, batch_id=at)
        actions.append(assessment.action)
        if assessment.action == "retrain":
            stream.monitor.adopt(assessment)
    return actions


@guards("ended episodes")
def test_the_labels_of_a_fault_that_has_ended_change_nothing():
    stream = Stream()
    batches = [stream.draw(SOURCE) for _ in range(9)]
    for at in (1, 2, 3):
        batches[at] = batches[at][0], reweight_scores(batches[at][1], np.array([1, 0.02]))

    assert set(late(stream, batches, 3)[4:]) == {"keep"}


@guards("groundless")
def test_a_correction_that_was_learnt_during_a_fault_goes_when_the_fault_does():
    stream = Stream()
    batches = [stream.draw(SOURCE) for _ in range(5)]
    for at in range(4):
        batches[at] = batches[at][0], reweight_scores(batches[at][1], np.array([1, 0.02]))

    actions = late(stream, batches, 1)

    assert ("retrain" in actions[:4], actions[4], stream.odds) == (True, "retrain", 1)


@pytest.mark.parametrize("kept", [(1, 0), (0.3, 1), (0, 1)])
def test_a_history_that_was_chosen_by_class_corrects_nothing(kept):
    stream = Stream(labels=0)
    for at in range(4):
        labels, scores = stream.draw(SOURCE)
        rows = stream.rng.random(len(labels)) < np.array(kept)[labels]
        stream.monitor.learn(f"old {at}", labels[rows], scores[rows])

    assert stream.step(stream.draw(SOURCE)).action == "keep"


@pytest.mark.parametrize(
    ("source", "label", "count"), [(SOURCE, 1, 20), ((0.95, 0.05), 0, 300), ((0.98, 0.02), 0, 1000)]
)
def test_labels_of_one_class_alone_correct_nothing(source, label, count):
    stream = Stream(source, rows=10_000, labels=0)
    for at in range(8):
        labels, scores = stream.draw(source)
        stream.step((labels, scores))
        rows = np.flatnonzero(labels == label)[:count]
        stream.monitor.learn(at, labels[rows], scores[rows])

    assert stream.moves == []


def test_rows_that_a_join_repeated_count_once():
    stream = Stream(labels=0)
    for at in range(15):
        labels, scores = stream.draw(SOURCE)
        stream.step((labels, scores))
        stream.monitor.learn(at, np.repeat(labels[:20], 20), np.repeat(scores[:20], 20, axis=0))

    assert {each.action for each in stream.answers} == {"keep"}
    assert "are not used" not in stream.answers[-1].reason


@guards("beyond luck")
def test_while_label_shift_holds_a_few_labels_do_not_second_guess_its_correction():
    stream = Stream((0.2,) * 5, labels=100, margin=1.5)

    for _ in range(15):
        stream.step(stream.draw((0.6, 0.1, 0.1, 0.1, 0.1)))

    assert [stream.answers[at].basis for at in stream.moves] == ["scores"]


@guards("sure bias")
def test_a_bias_that_few_labels_cannot_show_teaches_no_weights():
    stream = Stream(labels=60)

    learnt = [stream.step(stream.draw(stream.source, 3000)).diagnosis.labels for _ in range(6)][1:]

    assert all(each.learnt.is_identity for each in learnt if each.batches)


@guards("worth a move")
def test_a_gain_of_little_more_than_the_minimum_does_not_move_the_alias():
    stream = Stream(policy=Policy(min_gain=0.12))

    for _ in range(8):
        last = stream.step(stream.biased(3.5))

    labels = last.diagnosis.labels
    assert not stream.moves
    assert labels.expected_gain(labels.learnt, last.case.base).share > 0.12


@guards("harm since serving")
def test_a_correction_that_labels_show_to_do_harm_goes_though_no_move_would_be_worth_it():
    stream = Stream(labels=150)
    stream.monitor.adopt(stream.step(stream.draw(SHIFTED, 3000), adopt=False))
    assert stream.odds > 2

    for _ in range(5):
        stream.step(stream.biased(0.7, SHIFTED))

    assert stream.odds == 1


@guards("familiar history")
def test_history_that_is_like_no_known_batch_teaches_nothing():
    stream = Stream(labels=0)
    for day in range(3):
        labels, scores = stream.biased(4, rows=30_000)
        flagged = np.argsort(-scores[:, 1])[:1500]
        stream.monitor.learn(f"old {day}", labels[flagged], scores[flagged])

    assert not stream.step(stream.draw(stream.source, 3000)).diagnosis.labels.batches


@guards("left to labels")
def test_scores_that_no_mix_fits_do_not_take_back_what_labels_taught():
    stream = Stream()

    def tilted():
        scores = softmax(np.log(stream.draw(stream.source, 3000)[1]) * 2.5, axis=1)
        chances = reweight_scores(softmax(np.log(scores) / 2.5, axis=1), np.array([1, 6]))[:, 1]
        return (stream.rng.random(3000) < chances).astype(int), scores

    answers = [stream.step(tilted()) for _ in range(12)]

    assert stream.odds > 2
    assert not any(each.action == "retrain" and each.returns_to_base for each in answers)
