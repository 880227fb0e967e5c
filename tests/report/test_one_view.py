"""Every rendering of a gate says the same, and says only what is known."""

import re

import pytest
from msgspec.structs import replace

from airflow_labelshift.report.formats import number
from airflow_labelshift.report.messages import summary_lines
from airflow_labelshift.report.page import render_report
from airflow_labelshift.report.status_views import render_overview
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
