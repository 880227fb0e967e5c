"""A run's report, log and approval text once labels have come."""

import dataclasses
import re
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import fields, replace
from sklearn.metrics import recall_score, roc_auc_score

from airflow_labelshift.correction.build import Build
from airflow_labelshift.decision.labels import KEPT_BATCHES
from airflow_labelshift.gate.audit import Audit
from airflow_labelshift.reasons import WORDS, Reason
from airflow_labelshift.report.documents import Documents, Progress, describe
from airflow_labelshift.report.formats import percent, span
from airflow_labelshift.report.messages import approval_request, summary_lines
from airflow_labelshift.report.mix import mix_of
from airflow_labelshift.report.page import render_report
from airflow_labelshift.report.tables import arriving_sentence
from tests.support import reports
from tests.support.pages import assert_inert, elements, words
from tests.support.watching import Watched

SOURCE = [0.8, 0.2]


def decided(documents, **changes):
    return replace(documents, verdict=replace(documents.verdict, **changes))


def heading(documents):
    return re.search("<h1>(.*)</h1>", render_report(documents))[1]


def true_marks(page):
    chart = page.partition('<div class="timeline">')[2]
    return [attributes.get("class") for _, attributes in elements(chart)].count("true")


def test_measured_performance_stands_beside_the_estimate():
    gate = reports.Gate(SOURCE)
    documents, audit = gate.live([0.5, 0.5])
    recall = recall_score(gate.labels, gate.scores.argmax(axis=1))

    page = render_report(replace(documents, audit=audit))

    shown = words(page, "audit")
    assert audit.reason in words(page)
    assert "Class “1” is 50.0%, from its labels." in words(page)
    assert f"The scores alone suggest {documents.weights.prevalence[1]:.1%} for class 1." in words(
        page, "shares"
    )
    assert f"Recall {documents.verdict.figures['estimated_recall']:.1%} {recall:.1%}" in shown
    assert f"AUC {roc_auc_score(gate.labels, gate.scores[:, 1]):.3f}" in shown
    assert "interval" not in shown


def test_a_sample_of_labels_has_its_interval():
    documents, audit = reports.Gate(SOURCE).live(SOURCE, labelled=slice(300))

    shown = words(render_report(replace(documents, audit=audit)), "shares")

    assert f"{audit.true_prevalence_low[1]:.1%} to {audit.true_prevalence_high[1]:.1%}" in shown


def test_one_versions_estimates_are_not_set_beside_anothers_measurements():
    documents, audit = reports.Gate(SOURCE).live(SOURCE)
    audit = replace(audit, serving_version="1")

    same, other = (
        words(render_report(replace(decided(documents, serving_version=version), audit=audit)), "audit")
        for version in ("1", "4")
    )

    assert "Version 1, on the labelled rows Estimated Measured" in same
    assert "Version 1, on the labelled rows Measured" in other


def test_flagged_rows_alone_say_nothing_of_the_mix():
    gate = reports.Gate(SOURCE)
    for _ in range(2):
        documents, audit = gate.live(SOURCE, labelled=lambda scores: scores[:, 1] > 0.5)

    page = render_report(replace(documents, audit=audit))

    assert "are not a fair sample" in words(page)
    assert re.findall(r"[\d.]+%", words(page, "audit")) == [f"{audit.measured['precision']:.1%}"]
    assert true_marks(page) == 0
    assert "from its scores, if only the mix moved" in words(page)


def test_the_history_has_every_true_share_however_old():
    gate = reports.Gate(SOURCE)
    gate.check(SOURCE)
    for _ in range(KEPT_BATCHES + 3):
        documents, audit = gate.live(SOURCE, rows=200)

    assert true_marks(render_report(documents)) == KEPT_BATCHES + 2
    assert true_marks(render_report(replace(documents, audit=audit))) == KEPT_BATCHES + 3


def test_a_correction_from_labels_leads_with_them_under_a_stable_verdict():
    documents = replace(reports.mended_by_labels(), audit=None)
    weights, figures = documents.weights, documents.outcome.comparison.figures
    best = f"{weights.best_prevalence[1]:.1%}"
    interval = span(weights.best_prevalence_low[1], weights.best_prevalence_high[1])

    page, log = render_report(documents), summary_lines(documents)

    asked = replace(documents, outcome=Progress())
    assert (documents.verdict.verdict, heading(asked)) == ("stable", "The labels call for a correction")
    assert f"is {best} (95% interval {interval}), from its scores and earlier labels" in words(page)
    assert f"fraud 20.0% {best} {interval}" in words(page, "shares")
    assert f"suggest {weights.prevalence[1]:.1%} for class fraud, which the labels overrule" in words(page)
    assert span(weights.prevalence_low[1], weights.prevalence_high[1]) not in words(page)
    assert f"Class fraud was {documents.history.batches[-2].true_prevalence[1]:.1%} of batch" in words(page)
    assert documents.verdict.assumption in words(page, "why")
    assert words(page, "weights").endswith(f" {weights.correction_weights[1]:.2f}")
    assert f"{figures['serving_loss']:#.4g} {figures['candidate_loss']:#.4g}" in words(page, "comparison")
    assert not re.search("holdout|new class mix|new mix", words(page, "comparison"))
    assert "rests on labels" in log[0]
    assert log[3].endswith(f" {weights.correction_weights[1]:.2f}")
    assert " ".join(log[-2].split()).endswith(f"{best} {interval}")


@pytest.mark.parametrize(
    ("verdict", "action", "code", "title"),
    [
        ("label_shift", "keep", "overruled", "the labels overrule them"),
        ("stable", "investigate", "decayed", "the model has decayed"),
        ("other_shift", "keep", "harmless", "the labels show no harm"),
        ("inconclusive", "keep", "labels_only", "call for no change"),
        ("stable", "keep", "blocked", "cannot be made now"),
    ],
)
def test_the_heading_says_what_the_labels_found(verdict, action, code, title):
    base = replace(reports.mended_by_labels(), outcome=Progress(), audit=None)
    documents = decided(base, verdict=verdict, action=action, grounds=Reason(code, {}))

    assert code in WORDS
    assert heading(documents).endswith(title)
    assert 'id="weights"' not in render_report(documents)


@pytest.mark.parametrize(
    ("change", "title", "deed"),
    [
        ("renews", "train the model afresh", "The renewed model, version 2,"),
        ("returns_to_base", "a return to the base model", "The gate returned to the base model, version 2"),
    ],
)
def test_a_renewal_or_a_return_is_not_called_a_correction(change, title, deed):
    documents = decided(reports.mended_by_labels(), **{change: True})

    text = words(render_report(documents))

    assert heading(replace(documents, outcome=Progress())).endswith(title)
    assert deed in text
    assert "A correction multiplies" not in text


def test_a_users_own_model_does_not_answer_a_call_for_a_person():
    outcome = replace(reports.mended_by_labels().outcome, build=Build(method="external"))

    text = words(render_report(replace(reports.for_verdict("other_shift"), outcome=outcome)))

    assert "The retrained model, version 2," in text
    assert "You need to: check this batch's data" in text


def test_a_comparison_by_weights_shows_only_the_loss():
    documents = reports.mended_by_labels()
    figures = {"serving_loss": 0.8, "candidate_loss": 0.7}
    comparison = dataclasses.replace(
        documents.outcome.comparison, reason="The weights gain.", figures=figures
    )

    page = render_report(replace(documents, outcome=replace(documents.outcome, comparison=comparison)))
    request = approval_request(reason="Due.", comparison=comparison, report=None)

    assert "On labelled rows Serving Candidate Log-loss (offset removed) 0.8000 0.7000 The" in words(
        page, "comparison"
    )
    assert "| On labelled rows | Serving | Candidate |" in request
    assert "| Log-loss (offset removed) | 0.8000 | 0.7000 |" in request
    assert not re.search("n/a|holdout|alert rate", request + words(page, "comparison"))


@pytest.mark.parametrize("truth", [None, reports.more_positives])
def test_the_serving_models_figures_say_where_they_come_from(truth):
    gate = reports.Gate(SOURCE)
    for _ in range(3):
        documents, audit = gate.live(SOURCE, truth=truth)

    shown = words(render_report(documents), "serving")

    assert ("on the latest labelled rows" in shown) == (truth is not None)
    assert documents.verdict.figures["estimated_recall"] == pytest.approx(audit.measured["recall"], abs=0.08)


def test_class_names_stay_text_in_the_sections_on_labels():
    page = render_report(reports.mended_by_labels(reports.HOSTILE))

    assert all(reports.HOSTILE[0] in words(page, section) for section in ("shares", "weights"))
    assert_inert(page)


def test_documents_of_format_1_render():
    folder = Path(__file__).parents[1] / "formats" / "v1" / "day-2"
    stored = {
        field.name: msgspec.json.decode((folder / f"{field.name}.json").read_bytes(), type=field.type)
        for field in fields(Documents)
        if field.name not in ("audit", "failure", "segments")
    }
    audit = msgspec.to_builtins(reports.mended_by_labels().audit)
    del audit["measured"], audit["serving_version"]

    text = words(render_report(Documents(**stored, audit=msgspec.convert(audit, Audit))))

    assert "The corrected model, version 2, beat the serving one" in text
    assert "from its labels" in text
    assert not re.search("Measured|rests on labels", text)


def test_labels_that_are_still_coming_are_shown_with_their_expected_end_and_their_delays():
    watched, batches = Watched(), []
    for now in range(8):
        for at, (labels, scores) in enumerate(batches):
            watched.monitor.learn(at, labels * (np.arange(len(labels)) % 3 < now - at), scores)
        batches.append(watched.draw(watched.source))
        documents = describe(watched.monitor.check(batches[-1][1], batch_id=now))

    text, youngest = words(render_report(documents)), documents.history.arriving.batches[-1]

    assert youngest.expected[1] == pytest.approx(0.2, abs=0.03)
    assert youngest.so_far[1] == pytest.approx(0.2 / 3, abs=0.02)
    assert f"{percent(youngest.so_far[1])} {percent(youngest.expected[1])}" in text
    assert "Share of each class that is known" in text
    assert f"{percent(youngest.so_far[1])} of its rows" in arriving_sentence(
        documents, mix_of(documents).rows[1]
    )
    assert "from its scores and earlier labels" in text
