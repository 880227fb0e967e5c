"""Times, numbers and truth values mean the same in every format."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from airflow_labelshift import estimate_shift
from airflow_labelshift.data import open_files, text
from airflow_labelshift.data.late import LateSource
from airflow_labelshift.data.source import Selection
from airflow_labelshift.errors import ConfigurationError, DataError, ModelError
from airflow_labelshift.stats.classes import match_labels
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_labelled
from tests.support.classifiers import save_sklearn
from tests.support.shell import mail
from tests.support.tables import read_table

NEW_YEAR = 1767225600


def read(tmp_path, values, kind, suffix="csv", **options):
    frame, path = pd.DataFrame({"id": range(len(values)), "x": values}), tmp_path / f"rows.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    return read_table(open_files(path, options=options), types={"x": kind})["x"].tolist()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("number", [int, float, Decimal])
@pytest.mark.parametrize(("dateformat", "other", "unit"), [("%s", "%Q", 1), ("%Q", "%s", 1000)])
def test_times_since_1970_need_their_unit(tmp_path, suffix, number, dateformat, other, unit):
    values = [number(unit * NEW_YEAR), number(unit * (NEW_YEAR + 61))]

    times = read(tmp_path, values, "clock", suffix, dateformat=dateformat)

    assert times == [pd.Timestamp("2026-01-01 00:00Z"), pd.Timestamp("2026-01-01 00:01:01Z")]
    for options in ({}, {"dateformat": other}):
        with pytest.raises(DataError, match=f"column 'x' holds .* dateformat, .*{dateformat}"):
            read(tmp_path, values, "clock", suffix, **options)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("number", [int, Decimal])
def test_a_date_stored_as_a_number(tmp_path, suffix, number):
    assert read(tmp_path, [number(20260102)], "clock", suffix) == [pd.Timestamp("2026-01-02")]


@pytest.mark.parametrize("dateformat", ["%F", "%s.%f", "%-d/%m/%Y", "%Y%", "yyyy-mm-dd"])
def test_a_format_that_python_lacks_is_refused(dateformat):
    with pytest.raises(ConfigurationError, match="must be a format such as"):
        open_files("rows.csv", options={"dateformat": dateformat})


@pytest.mark.parametrize("piece", [1, 1000])
@pytest.mark.parametrize("zone", ["Z", "+09:00", "-05"])
@pytest.mark.parametrize("order", [1, -1])
def test_times_with_and_without_a_zone_are_refused(tmp_path, monkeypatch, piece, zone, order):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", piece)
    with pytest.raises(DataError, match=r"line 3: column 'x' .* Give a zone to all or none"):
        read(tmp_path, ["2026-01-01 08:00", f"2026-01-01 09:00{zone}"][::order], "clock")


@pytest.mark.parametrize("options", [{}, {"types": {"x": "datetime"}}])
def test_an_offset_is_kept_whatever_the_format(tmp_path, options):
    times = read(tmp_path, ["02/01/2026 08:00 +0900"], "clock", dateformat="%d/%m/%Y %H:%M %z", **options)
    assert times == ["2026-01-02 08:00:00+09:00"]


@pytest.mark.parametrize(("kind", "expected"), [("label", 2**60 + 1), ("text", str(2**60 + 1))])
def test_a_database_s_whole_number_keeps_its_digits(tmp_path, kind, expected):
    assert read(tmp_path, [Decimal(2**60 + 1)], kind, "parquet") == [expected]


SPELLINGS = [("f", "t"), ("N", "Y"), ("No", "Yes"), ("FALSE", "TRUE"), ("off", "on"), ("0", "1")]


@pytest.mark.parametrize("words", SPELLINGS)
@pytest.mark.parametrize("kind", ["boolean", "integer", "float"])
def test_a_declared_flag_may_be_spelt_in_any_way(tmp_path, words, kind):
    assert read(tmp_path, words, kind) == [0, 1]
    assert read(tmp_path, words, "text") == list(words)


@pytest.mark.parametrize("words", SPELLINGS)
@pytest.mark.parametrize("classes", [(0, 1), (False, True), ("no", "yes"), ("T", "F"), ("0", "1")])
def test_late_labels_may_spell_yes_and_no_in_any_way(tmp_path, words, classes):
    (tmp_path / "late.csv").write_text(f"id,label\n1,{words[1]}\n2,\n3,{words[0]}\n")
    selection = Selection(columns=("label",), types={"label": "label"})

    found = LateSource(open_files(tmp_path)).read(selection, Measurement(classes), {"": "all"})

    assert found["all"].labels.tolist() == ([0, 1] if classes[0] == "T" else [1, 0])


@pytest.mark.parametrize("classes", [(0, 1, 2), ("F", "M"), (1, 2), ("f", "n")])
def test_a_letter_is_no_truth_value_among_other_classes(classes):
    assert match_labels(["y", "no"], classes) == [-1, -1]


@pytest.mark.parametrize("number", [Decimal, float])
def test_scores_in_an_array_may_be_a_database_s_numbers(number):
    rows = mail(1000, 0.3, seed=0).round(4)
    scores = np.array([number(str(score)) for score in rows["p_spam"]], dtype=object)
    expected = estimate_shift(rows["kind"], rows["p_spam"], rows["p_spam"][:600]).prevalence

    assert estimate_shift(rows["kind"], scores, scores[:600].tolist()).prevalence == pytest.approx(expected)


def test_the_advice_for_a_flag_that_no_signature_declares_works(tmp_path):
    rows = mail(500, 0.3, seed=0)
    features = pd.DataFrame({"links": rows["links"], "flag": rows["p_spam"] > 0.5})
    fitted = LogisticRegression().fit(features, rows["kind"])
    model = save_sklearn(fitted, tmp_path / "model", features, signature=False)
    path, measurement = tmp_path / "rows.csv", Measurement(("ham", "spam"), label="kind")
    rows.assign(flag=np.where(features["flag"], "t", "f")).to_csv(path, index=False)

    with pytest.raises(ModelError, match=r"declare it as boolean .* reader option types"):
        score_labelled(open_files(path), model, measurement)
    _, found = score_labelled(open_files(path, options={"types": {"flag": "boolean"}}), model, measurement)

    assert found.scores == pytest.approx(fitted.predict_proba(features))
