import re
from dataclasses import replace

import pytest

from airflow_labelshift.gate.player import Labelling
from airflow_labelshift.report.backtest import backtest_lines, conclusion, find_decay, track_records
from airflow_labelshift.report.backtest_page import draw_backtest
from tests.support import reports
from tests.support.pages import assert_inert, words

SOURCE = [0.8, 0.2]
PERIODS = {
    ".": (SOURCE,),
    "s": ([0.4, 0.6],),
    "0": ([1.0, 0.0],),
    "m": (SOURCE, reports.more_positives),
    "x": (SOURCE, reports.shuffled),
    "_": (SOURCE, None, 0),
}


def replayed(story, **options):
    return reports.backtest([PERIODS[letter] for letter in story], **options)


@pytest.mark.parametrize(
    ("story", "since"),
    [
        ("..xxx", 2),
        ("x...xxx", 4),
        (".xxxx.xxx", 1),
        (".xx_xxx.", 1),
        ("..sss", None),
        ("..000", None),
        ("....x", None),
        ("xxxxxxxx..", None),
    ],
)
def test_decay_is_a_loss_that_no_weights_mend_and_that_lasts(story, since):
    result = replayed(story)

    named = re.findall(r"has decayed: from period week (\d+) on", conclusion(result))

    assert named == ([] if since is None else [str(since)])


def test_a_few_rows_are_no_proof_of_decay():
    result = replayed("..xxx")
    noisy = [
        replace(period, with_best_weights=replace(period.with_best_weights, standard_error=1.0))
        for period in result.periods
    ]

    assert find_decay(replace(result, periods=tuple(noisy))) is None


def test_the_track_record_counts_the_periods_that_have_an_estimate():
    result = replayed("mmmm_mmmm", labelling=Labelling())
    periods = [period for period in result.periods if period.rows]
    held = sum(each.best_low[1] <= each.true_prevalence[1] <= each.best_high[1] for each in periods)

    records, lines = track_records(result), backtest_lines(result, 1)

    assert (records["estimate"].periods, records["estimate"].held) == (8, [7, 7])  # Once labels widen it.
    assert records["estimate"].error[1] == pytest.approx(0.24, abs=0.03)
    assert held >= 4
    assert next(line for line in lines if line.startswith("best,")).endswith(f" {held} of 8")


@pytest.mark.parametrize("labelling", [None, Labelling()], ids=["no labels", "labels"])
def test_the_page_has_the_conclusion_and_users_text_stays_text(labelling):
    name = "<script>$^$ {}"
    result = replayed(".ss_xxx", classes=reports.HOSTILE[::-1], name=name, labelling=labelling)

    page = reports.backtest_page(result)

    assert conclusion(result) in words(page)
    assert "it has decayed</h1>" in page
    assert f"this gate {result.loss['gate']:.4f}" in words(page, "strategies")
    assert f"{name.format(1)} 1,500 60.0%" in words(page, "periods")
    assert f"{result.periods[1].measured['recall']:.1%}" in words(page, "performance")
    assert reports.HOSTILE[0] in words(page, "shares")
    assert ("Basis" in words(page, "periods")) == (labelling is not None)
    assert not re.search(r"\b(nan|inf|None)\b", page)
    assert_inert(page)


def test_the_plot_has_the_best_estimate_and_takes_no_name_for_a_formula():
    result = replayed(".xxx", name="$^$ {}", labelling=Labelling())

    figure = draw_backtest(result, 1)
    figure.draw_without_rendering()

    [line] = [line for line in figure.axes[0].lines if line.get_label() == "best estimate"]
    assert list(line.get_ydata()) == [period.best_prevalence[1] for period in result.periods]
