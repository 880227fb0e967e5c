import pytest

from airflow_labelshift.report.formats import number, percent, plain
from airflow_labelshift.report.messages import approval_request, summary_lines
from tests.support import reports


@pytest.mark.parametrize(
    ("share", "text"),
    [(0.239, "23.9%"), (0.002, "0.20%"), (0.998, "99.80%"), (0.00004, "0.0040%"), (0, "0%"), (None, "n/a")],
)
def test_shares_keep_two_digits_near_either_end(share, text):
    assert percent(share) == text


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (6.04e-37, "0"),
        (2.5e-5, "0.0000250"),
        (3e9, "3,000,000,000"),
        (0.68, "0.680"),
        (36.14, "36.1"),
        (99.96, "100"),
        (1902.3, "1,902"),
        (0, "0"),
    ],
)
def test_numbers_have_three_digits(value, text):
    assert number(value) == text


def test_a_name_cannot_forge_a_log_line_or_steer_a_terminal():
    assert plain("a\nb\x1b[2J") == r"a\nb\x1b[2J"


def test_the_log_table_stays_short_with_the_mover_first():
    lines = summary_lines(reports.many_classes(100, name="x" * 500 + "{}"))

    assert len(lines) == 17
    assert lines[3].split()[0].endswith("x7")
    assert "88 more classes" in lines[-2]


def test_the_approval_request_compares_the_models_and_links_only_to_the_report():
    comparison = reports.for_verdict("label_shift").outcome.comparison
    losses = (comparison.figures[f"{model}_loss"] for model in ("serving", "candidate"))

    text = approval_request(
        reason="Class '[x](http://a.test)' moved.", comparison=comparison, report="http://b.test/#/a b)"
    )

    assert "| Log-loss (offset removed) | {:.4f} | {:.4f} |".format(*losses) in text
    assert "[x]" not in text
    assert "http://a.test" not in text
    assert text.endswith("[Open the report](http://b.test/#/a%20b%29)")
