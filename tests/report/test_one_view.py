"""Every rendering of a gate says the same, and says only what is known."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from airflow_labelshift.report.formats import number, percent
from airflow_labelshift.report.messages import summary_lines
from airflow_labelshift.report.page import describe_run, render_report
from airflow_labelshift.report.status import PastRun
from airflow_labelshift.report.status_views import gate_lines, render_overview, without_bars
from airflow_labelshift.report.view import after_audit
from tests.support import reports
from tests.support.histories import History, differences, play
from tests.support.pages import words

QUIET, SHIFTED = [0.8, 0.2], [0.4, 0.6]


@pytest.mark.parametrize("seed", range(16))
def test_no_two_renderings_differ(seed):
    assert [each for history in play(seed) for each in differences(history)] == []


def test_a_report_that_ignored_its_gate_would_be_found_out():
    history = History("two classes")
    history.batch(QUIET)
    history.label(hidden=0.4)

    history.report = lambda: render_report(history.records["day0"])

    assert differences(history)[0].startswith("report has the tasks ()")


def test_a_correction_from_labels_is_not_offered_for_rollback_and_its_limits_are_said():
    history = History("two classes")
    history.batch(QUIET)
    history.label(hidden=0.55)

    promoted = history.batch(QUIET).outcome

    (need,), text = history.view().attention, words(history.report())
    assert need.commands == ("labelshift acknowledge monitor --kind contradicted",)
    assert f"{need.task}. Once that is in hand, to silence this problem" in text
    assert f"version {promoted.version} does worse than a constant answer" in history.view().caution
    assert text.count(history.view().caution) == 1


def test_a_rollback_of_a_label_free_correction_is_offered_second_with_its_caption():
    history = History("two classes")
    history.batch(SHIFTED)
    history.label(hidden=0.5)

    (need,) = history.view().attention

    assert [command.split()[1] for command in need.commands] == ["acknowledge", "roll-back"]
    assert "Or, if version 1 does harm, to go back" in words(render_overview([history.view()]))


def test_a_model_that_beats_a_constant_answer_gets_no_caution():
    history = History("two classes")
    history.batch(SHIFTED)
    history.batch(SHIFTED)
    history.label()
    history.label()

    assert "constant answer:" not in words(history.report())


def test_a_move_of_the_alias_outdates_the_headline_of_a_promotion():
    history = History("two classes")
    history.batch(SHIFTED)
    assert history.view().headline == "Version 1 was promoted"

    history.answer()

    assert history.view().headline == "The alias has moved to version base since the last batch"
    assert "This batch Version 1 was promoted." in words(history.report())
    assert "At the time, fraud version base served" in words(history.report(), "comparison")


def test_a_reason_stops_asking_for_an_answer_that_was_given():
    history = History("two classes")
    history.batch(SHIFTED, promote=False)
    assert "promote it or turn it down" in history.batch(SHIFTED).verdict.reason

    history.answer()

    for text in (words(history.report()), " ".join(gate_lines(history.view()))):
        assert "Nothing to do" in text
        assert "was then waiting for a person" in text
        assert "turn it down" not in text


def test_only_a_stored_report_says_what_it_cannot_know():
    history = History("two classes")
    record = history.batch(QUIET)
    warning = "moved by hand, or the gate has stopped. To check: labelshift status monitor"

    assert warning in words(history.report())
    assert warning in " ".join(describe_run(record, history.view()).split())
    assert warning not in words(render_report(record, history.view(), links={"overview": "/"}))


def test_the_recent_batches_name_their_class_and_end_with_the_latest():
    history = History("two classes")
    history.batch(QUIET)
    history.batch(SHIFTED)
    history.batch(SHIFTED, broken=True)

    gate = history.view()

    assert gate.facts["Recent batches"][1:] == (
        f"\N{FULL BLOCK}? class 1 went from {percent(gate.trend[0])} to unknown over 3 batches"
    )
    assert without_bars(gate.facts["Recent batches"]).startswith("class 1 went")


def test_status_gives_a_reason_once_and_says_which_shares_are_not_the_best_estimate():
    history = History("two classes")
    history.batch(SHIFTED)
    history.label()
    labelled = " ".join(gate_lines(history.view()))
    history.batch(SHIFTED, broken=True)

    assert "Any shares in this reason are from the scores alone." in labelled
    assert " ".join(gate_lines(history.view())).count("No class mix explains") == 1


def test_status_has_one_projection_of_a_batch_whose_labels_are_still_coming():
    history, rises = History("two classes"), []
    for now in range(8):
        for at, (name, time, labels, scores, _) in enumerate(history.unlabelled):
            labels = labels | rises[at] if at == 6 else labels
            known = labels * (np.arange(len(labels)) % 3 < now - at)
            audit = history.monitor.learn(name, known, scores)
            names = {"batch_id": name, "batch_time": time, "run_id": name, "base": "base"}
            history.snapshot = after_audit(history.snapshot, audit, **names)
        assert not (now == 7 and history.view().arriving), "newer labels outdate the projection"
        history.batch(QUIET)
        rises.append(history.rng.random(1500) < 0.4)

    gate = history.view()
    stale = PastRun(batch_id="day6", run_id="day6", status="FINISHED", best_share=0.9, basis="labels so far")

    (need,), newest = (each for each in gate.attention if each.kind == "contradicted"), gate.expected["day6"]
    assert (audit.is_expected, audit.outcome) == (True, "estimate_missed")
    assert "%" not in need.reason
    assert gate.arriving.endswith(f"{percent(newest)} expected")
    assert gate.trend[-2] == gate.with_projection(stale).best_share == newest


def test_the_count_of_labelled_batches_adds_up():
    gate = reports.Gate(QUIET)
    gate.live(QUIET)
    _, few = gate.live(QUIET, labelled=slice(40))

    said = gate.check(QUIET).verdict.assumption

    assert few.outcome == "inconclusive"
    assert said.startswith(
        "Of 2 labelled batches, label shift held on 1 and failed on 0, with 1 inconclusive"
    )


def test_the_details_say_what_the_test_and_the_estimator_do():
    details = words(render_report(reports.for_verdict("stable")), "details")

    assert "Test Whether the mean score changed, against the holdout" in details
    assert "which finds the mix of the holdout's classes that best explains the batch's scores" in details


def test_with_segments_the_weights_shown_are_those_that_serve():
    history = History("segments")
    history.batch([0.3, 0.7])
    promoted = history.report()
    history.batch([0.3, 0.7])

    serving = history.monitor._transform(history.monitor._version)
    north, others = (
        " ".join(map(number, each.weights)) for each in (serving.of_segment("north"), serving.common)
    )
    assert north != others
    for page in (promoted, history.report()):
        assert words(page, "weights").endswith(
            f"Version 1, in north {north} Version 1, in other segments {others}"
        )


def test_with_pooled_classes_the_action_leads_and_no_share_is_made_up():
    history = History("pooled")
    documents = history.batch([0.8, 0.02, 0.18])

    page = history.report()

    assert (documents.verdict.verdict, documents.verdict.action) == ("negligible", "investigate")
    assert '<header class="other_shift">' in page
    assert "no correction is due" not in page
    assert "The class mix is unknown, since the model cannot tell some classes apart." in words(page)
    assert words(page).partition("Confusion")[0].count("%") == 1, "only the share that serves is known"
    assert (history.view().mix, sum("unknown" in line for line in summary_lines(documents))) == ({}, 3)


@pytest.mark.parametrize(
    ("verdict", "pvalue", "misfit", "answer"),
    [
        ("stable", 0.4, None, "Yes."),
        ("other_shift", 0.4, None, "Yes."),
        ("stable", 0.003, None, "Not exactly."),
        ("other_shift", 0.003, None, "Not exactly."),
        ("other_shift", 1e-9, 0.3, "No."),
    ],
)
def test_whether_a_mix_explains_the_scores_is_said_by_the_figures(verdict, pvalue, misfit, answer):
    documents = reports.for_verdict("stable")
    decision = replace(
        documents.verdict, verdict=verdict, figures=documents.verdict.figures | {"misfit": misfit}
    )

    page = render_report(replace(documents, verdict=decision, fit=replace(documents.fit, pvalue=pvalue)))

    assert words(page, "fit").startswith(f"Does a class mix explain the scores? {answer} The")


def test_a_quiet_page_has_no_exponent_and_no_warning():
    gate = reports.Gate(QUIET)
    for _ in range(12):
        documents = gate.check(QUIET)
    documents = replace(
        documents,
        verdict=replace(documents.verdict, figures=documents.verdict.figures | {"evidence": 6.04e-37}),
    )
    grounds = documents.verdict.grounds
    grounds.figures["figures"].figures["evidence"] = 6.04e-37

    page = render_report(documents)

    assert words(page).count("under 0.001") == 2
    assert not re.search(r"\de[-+]\d", words(page))
    assert 'class="warning"' not in page


def test_an_empty_overview_says_what_to_do():
    assert "add a LabelShiftTaskGroup to a DAG" in words(render_overview([]))
