import re
from collections import Counter
from decimal import Decimal
from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace

from airflow_labelshift import Monitor, Policy
from airflow_labelshift.report.documents import Approval, Origin, Outcome, Provenance, describe
from airflow_labelshift.report.page import render_report
from tests.support import reports
from tests.support.pages import assert_inert, elements, words


@pytest.mark.parametrize("verdict", reports.VERDICTS)
def test_the_outcome_and_what_to_do_come_first_and_the_statistics_below(verdict):
    documents = reports.for_verdict(verdict)

    page = render_report(documents)

    top = words(page.partition("<section")[0] + "</body>")
    is_call = verdict in ("other_shift", "inconclusive")
    assert ("You need to: " in top, "Nothing to do." in top) == (is_call, not is_call)
    assert ("The class mix is unknown" in top) == is_call
    assert not re.search(r"\bp\s[<=]", top)
    assert f"Verdict {verdict} , action {documents.verdict.action}" in words(page, "why")
    assert documents.verdict.reason.replace(", so that is due", "") in words(page, "why")


@pytest.mark.parametrize("verdict", reports.VERDICTS)
def test_advice_on_narrowing_an_interval_is_only_for_a_mix_that_moved(verdict):
    documents = reports.for_verdict(verdict)
    documents = replace(documents, weights=replace(documents.weights, advice="Label more fraud."))

    assert ("Label more fraud." in render_report(documents)) == (verdict in ("negligible", "label_shift"))


@pytest.mark.parametrize("classes", [10, 12, 100])
def test_the_shares_that_it_shows_add_up(classes):
    page = render_report(reports.many_classes(classes))

    table = words(page.partition("<details>")[0] + "</section>" * (classes > 12), "shares")
    rows = re.findall(r"(?:product \d+|All others) ([\d.]+)% ([\d.]+)%", table)

    assert len(rows) == min(classes, 13)
    assert [sum(map(Decimal, column)) for column in zip(*rows, strict=True)] == [100, 100]


def test_each_section_holds_its_figures():
    documents = reports.for_verdict("label_shift")
    weights, figures = documents.weights, documents.outcome.comparison.figures
    now, low, high = (
        getattr(weights, name)[1] for name in ("prevalence", "prevalence_low", "prevalence_high")
    )

    page = render_report(documents)

    assert f"fraud 20.0% {now:.1%} {low:.1%} to {high:.1%}" in words(page, "shares")
    assert words(page, "weights").endswith("Version 2 {:.3f} {:.2f}".format(*weights.correction_weights))
    assert f"sigma_min is {documents.confusion.sigma_min:.3f}" in words(page, "confusion")
    assert "Yes." in words(page, "fit")
    assert "Class fraud by the scores alone, last 4 batches" in words(page, "history")
    assert f"{figures['serving_loss']:.4f} {figures['candidate_loss']:.4f}" in words(page, "comparison")


def test_the_matrix_has_a_row_for_each_true_class():
    labels, predicted = ["a"] * 100 + ["b"] * 200, ["a"] * 90 + ["b"] * 10 + ["a"] * 50 + ["b"] * 150
    monitor = Monitor(labels, predicted)

    page = render_report(describe(monitor.check(predicted)))

    assert "a 90 90.0% 10 10.0% b 50 25.0% 150 75.0%" in words(page, "confusion")
    assert "Give the gate probabilities" in words(page, "fit")


@pytest.mark.parametrize("policy", [Policy(), Policy.paper()], ids=["default", "paper"])
def test_a_model_that_tells_nothing_apart_gets_no_invented_figure(policy):
    monitor = Monitor([0, 1] * 100, np.zeros(200, dtype=int), policy=policy)

    text = words(render_report(describe(monitor.check([0] * 100))))

    assert "The gate cannot tell" in text
    assert not re.search(r"\b(nan|inf)\b|None[^ ]", text)


@pytest.mark.parametrize("outcome", [None, *get_args(Outcome)])
def test_only_a_promotion_is_called_one(outcome):
    documents = reports.for_verdict("label_shift")
    documents = replace(documents, outcome=replace(documents.outcome, outcome=outcome))

    deed = words(render_report(documents)).partition("What was done")[2].partition("Serving model against")[0]

    assert deed.strip()
    assert ("and was promoted" in deed) == (outcome == "promoted")


def test_the_history_has_a_mark_for_each_verdict_and_for_the_correction():
    documents = reports.eventful_month()
    verdicts = Counter(batch.verdict for batch in documents.history.batches)

    history = render_report(documents).partition('<div class="timeline">')[2].partition("</section>")[0]

    shapes = Counter(re.findall(r", ([a-z ]+)</title>(<[^>]*>)", history))
    assert {verdict.replace(" ", "_"): count for (verdict, _), count in shapes.items()} == verdicts
    assert len({shape for _, shape in shapes}) == len(verdicts) >= 4
    assert [attributes.get("class") for _, attributes in elements(history)].count("serving") == 1
    assert re.findall(r">(2026-[\d-]+)<", history) == ["2026-01-01", "2026-01-16", "2026-01-30"]


def test_a_rare_class_keeps_its_digits_and_gets_a_scale_of_its_own():
    shares = words(render_report(reports.rare_class()), "shares")

    assert re.search(r"fraud 0\.20% 0\.\d\d% 0\.\d\d% to 0\.\d\d%", shares)
    assert (
        max(map(float, re.findall(r"([\d.]+)%", shares.partition("genuine")[0].partition("shift")[2]))) <= 2
    )


def test_a_hundred_long_names_stay_small_with_the_mover_first():
    page = render_report(reports.many_classes(100, name="x" * 500 + "{}"))

    assert len(page.encode()) < 300_000
    assert re.search(r"x+\.\.\.x+(\d+)", words(page, "shares"))[1] == "7"


def test_users_text_stays_text_and_nothing_is_fetched():
    script = reports.HOSTILE[0]
    provenance = dict.fromkeys(Provenance.__struct_fields__, script)
    provenance |= {
        "notes": [script],
        "data": {"holdout": Origin(script, script)},
        "approval": Approval(*[script] * 4),
    }

    page = render_report(replace(reports.eventful_month(), provenance=Provenance(**provenance)))

    assert all(name in words(page) for name in reports.HOSTILE)
    assert_inert(page)
