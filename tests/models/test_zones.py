"""A model that reads the hour gets every table's times on the clock of its holdout."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from airflow_labelshift.data import open_files
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.errors import DataError
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.predictors import ShippedModel
from airflow_labelshift.steps.scoring import hash_source, score_holdout, score_labelled
from tests.support.classifiers import TRAIN, Bench, save_sklearn
from tests.support.fraud import LABEL
from tests.support.late import Days, quiet

X, y = TRAIN[0][:400], TRAIN[1][:400]
WINTER, SUMMER, YEAR = ("2026-01-05", 20), ("2026-07-06", 20), ("2026-01-05", 360)
# How a table may store the same instants: its suffix, the times as it writes them, and its reader options.
FORMS = {
    "zone": (".parquet", lambda times: times, {}),
    "offsets": (".csv", lambda times: times, {}),
    "utc": (".parquet", lambda times: times.dt.tz_convert("UTC"), {}),
    "+00:00": (".csv", lambda times: times.dt.tz_convert("UTC"), {}),
    "z": (".csv", lambda times: times.dt.tz_convert("UTC").dt.strftime("%Y-%m-%dT%H:%M:%SZ"), {}),
    "epoch": (".csv", lambda times: times.map(pd.Timestamp.timestamp), {"dateformat": "%s"}),
    "no zone": (".parquet", lambda times: times.dt.tz_convert(None), {}),
}


def timed(season, zone="Europe/Berlin"):
    start, days = season
    hours = np.where(np.random.default_rng(0).random(len(y)) < 0.1 + 0.6 * y, 4, 5)
    clocks = pd.Timestamp(start) + pd.to_timedelta(np.arange(len(y)) % days * 24 + hours, "h")
    return X[["a"]].assign(at=clocks.tz_localize(zone))


def fit(reads_the_hour):
    def prepare(frame):
        return frame[["a"]].assign(night=(frame["at"].dt.hour == 4) & reads_the_hour)

    return make_pipeline(FunctionTransformer(prepare), LogisticRegression()).fit(timed(YEAR), y)


FITTED = fit(reads_the_hour=True)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_sklearn(FITTED, tmp_path_factory.mktemp("zones") / "base", timed(YEAR)).directory


def stored(frame, form, path):
    suffix, write, options = FORMS[form]
    table = frame.assign(at=write(frame["at"]), label=y)
    getattr(table, f"to_{suffix[1:]}")(path.with_suffix(suffix), index=False)
    return open_files(path.with_suffix(suffix), options=options)


def score(model, holdout, batch, folder):
    measured = score_holdout(stored(*holdout, folder / "holdout"), model, Measurement())
    return score_labelled(stored(*batch, folder / "batch"), model, measured.measurement)[1].scores


@pytest.mark.parametrize("batch", ["zone", "offsets", "utc", "+00:00", "z", "epoch"])
@pytest.mark.parametrize("holdout", ["zone", "offsets"])
def test_a_batch_is_scored_on_the_holdouts_clock(holdout, batch, saved, tmp_path):
    scores = score(LocalScorer(saved), (timed(YEAR), holdout), (timed(SUMMER), batch), tmp_path)

    np.testing.assert_allclose(scores, FITTED.predict_proba(timed(SUMMER)))


@pytest.mark.parametrize(
    ("zone", "first", "then", "form"),
    [
        ("Europe/Berlin", WINTER, SUMMER, "offsets"),
        ("Europe/London", SUMMER, WINTER, "offsets"),
        ("Asia/Kolkata", WINTER, SUMMER, "utc"),
        ("Europe/Berlin", WINTER, ("2026-02-20", 10), "utc"),
    ],
)
def test_a_holdout_with_one_offset_sets_the_clock_where_that_is_sure(
    zone, first, then, form, saved, tmp_path
):
    scores = score(LocalScorer(saved), (timed(first, zone), "offsets"), (timed(then, zone), form), tmp_path)

    np.testing.assert_allclose(scores, FITTED.predict_proba(timed(then, zone)))


@pytest.mark.parametrize(("holdout", "batch"), [("offsets", "utc"), ("zone", "no zone"), ("no zone", "zone")])
def test_a_doubtful_clock_is_refused_only_if_the_model_reads_it(holdout, batch, saved, tmp_path):
    tables, blind = ((timed(WINTER), holdout), (timed(SUMMER), batch)), fit(reads_the_hour=False)

    with pytest.raises(DataError, match="depend on the zone of 'at'"):
        score(LocalScorer(saved), *tables, tmp_path)
    scores = score(save_sklearn(blind, tmp_path / "blind", timed(YEAR)), *tables, tmp_path)
    np.testing.assert_allclose(scores, blind.predict_proba(timed(SUMMER)))


def test_sparks_executors_and_a_refit_use_the_holdouts_zone(saved, tmp_path):
    bench = Bench(LocalScorer(saved), tmp_path, (timed(SUMMER).assign(a=-X["a"]), y))
    in_utc = timed(YEAR).assign(at=timed(YEAR)["at"].dt.tz_convert("UTC"))

    shipped, (refitted, _) = ShippedModel.of(bench.base).load(), bench.refit((in_utc, y), {0: 1, 1: 1})

    for answer in (shipped.predict(in_utc), refitted.predict(timed(YEAR))):
        np.testing.assert_allclose(answer.scores, FITTED.predict_proba(timed(YEAR)))


def test_a_recorded_zone_that_this_machine_lacks_is_passed_over(saved):
    model = LocalScorer(saved)
    model.zones = {"at": "Atlantic/Unlisted Europe/Berlin"}

    scores = model.predict(timed(YEAR).assign(at=timed(YEAR)["at"].dt.tz_convert("UTC"))).scores

    np.testing.assert_allclose(scores, FITTED.predict_proba(timed(YEAR)))


def test_the_parts_of_a_source_may_have_different_zones(saved):
    rows = timed(YEAR).assign(label=y)
    parts = [rows[:200], rows[200:].assign(at=rows["at"].dt.tz_convert("+02:00"))]

    holdout = score_holdout(CallableSource(lambda: parts), LocalScorer(saved), Measurement())

    np.testing.assert_allclose(holdout.predictions.scores, FITTED.predict_proba(timed(YEAR)))


def test_a_row_is_known_again_however_its_time_is_stored(saved, tmp_path):
    sources = (stored(timed(YEAR), form, tmp_path / "rows") for form in FORMS)

    hashes = {
        hash_source(each, LocalScorer(saved), Measurement((0, 1)))[0].hashes.tobytes() for each in sources
    }

    assert len(hashes) == 1


def test_labels_in_another_zone_renew_and_judge_a_model_on_the_holdouts_clock(fraud):
    def world(rows, seed, *, by_night=True):
        """Every payment at four in the morning has become fraud."""
        frame = quiet(rows, seed)
        is_night = np.random.default_rng(seed + 1).random(rows) < 0.2
        at = pd.Timestamp("2026-01-05", tz="Europe/Berlin") + pd.to_timedelta(5 - is_night, "h")
        return frame.assign(at=at, **({LABEL: frame[LABEL] | is_night} if by_night else {}))

    def in_utc(rows, seed):
        frame = world(rows, seed)
        return frame.assign(at=frame["at"].dt.tz_convert("UTC"))

    for seed, path in ((1, fraud.train), (3, fraud.holdout)):
        world(3000, seed, by_night=False).to_parquet(path)
    night = FunctionTransformer(lambda frame: frame.assign(at=frame["at"].dt.hour == 4))
    fraud.register(make_pipeline(night, LogisticRegression()))
    days = Days(fraud, renew=True)

    gates = (days.run(day, in_utc) for day in range(1, 7))
    gate = next(gate for gate in gates if gate.document("verdict")["renews"])

    assert gate.result["outcome"] == "promoted"
    assert days.true_loss(world) < 0.7 * days.true_loss(world, "2")
