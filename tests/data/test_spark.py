import sys

import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from airflow_labelshift import LoggedPredictions, SparkTable
from airflow_labelshift.data.callables import CallableSource
from airflow_labelshift.data.profiling import count_columns
from airflow_labelshift.data.source import Selection
from airflow_labelshift.data.spark import open_spark_table
from airflow_labelshift.errors import ConfigurationError, DataError
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.models.scorer import LocalScorer
from airflow_labelshift.stats.estimate import estimate_from_summary, estimate_shift
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from tests.support.dag_runs import example_dag
from tests.support.fraud import SHIFTED, SOURCE, Fraud
from tests.support.spark import running_spark
from tests.support.tables import read_table

pytestmark = pytest.mark.slow

FEATURES = ["x", "visits.n"]
DAY = "it's monday"


def draw(rows, shares, seed):
    rng = np.random.default_rng(seed)
    label = rng.choice(3, rows, p=shares)
    visits = pd.array(rng.poisson(1 + 4 * (label == 2)), "Int64")
    visits[-1] = pd.NA  # so that only one partition has a gap
    return pd.DataFrame({"x": rng.normal(2.0 * (label == 1)), "visits.n": visits, "label": label})


HOLDOUT = draw(3000, [0.4, 0.3, 0.3], 1)
BATCH = draw(60_000, [0.7, 0.2, 0.1], 2)


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spark")
    (folder / "events").mkdir()
    for number in range(6):
        BATCH[number::6].assign(day=DAY).to_parquet(folder / "events" / f"{number}.parquet", index=False)
    HOLDOUT.assign(day="holdout").to_parquet(folder / "events" / "holdout.parquet", index=False)
    with running_spark(folder) as session:
        session.conf.set("spark.sql.files.maxPartitionBytes", "1m")
        session.read.parquet(str(folder / "events")).createOrReplaceTempView("events")
        yield session


@pytest.fixture(scope="module")
def estimator():
    train = draw(3000, [0.4, 0.3, 0.3], 0)
    return HistGradientBoostingClassifier(max_iter=10).fit(train[FEATURES].astype(float), train["label"])


@pytest.fixture(scope="module")
def model(estimator, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / "m"
    mlflow.sklearn.save_model(estimator, folder, serialization_format="cloudpickle", pip_requirements=[])
    return LocalScorer(folder)


@pytest.fixture(scope="module")
def holdout(spark, model):
    return score_holdout(
        open_spark_table(SparkTable("events", filters={"day": ["holdout"]})), model, Measurement()
    )


def test_the_executors_give_the_in_memory_result(holdout, model, estimator, monkeypatch):
    monkeypatch.setattr(model, "predict", lambda *_, **__: pytest.fail("the driver scored rows"))
    source = open_spark_table(SparkTable("events", filters={"day": DAY}))
    summary = summarize_batch(source, model, holdout.measurement, columns=holdout.columns)

    holdout_scores, scores = (
        estimator.predict_proba(rows[FEATURES].astype(float)) for rows in (HOLDOUT, BATCH)
    )
    expected = estimate_shift(HOLDOUT["label"], holdout_scores, scores)
    gap = np.abs(estimate_from_summary(holdout, summary).prevalence - expected.prevalence)
    assert summary.moments.counts.tolist() == np.bincount(scores.argmax(axis=1)).tolist()
    assert (gap < np.sqrt(np.diag(expected.covariance)) / 4).all()
    in_memory = sum(count_columns(holdout.columns, BATCH[part::6]).counts for part in range(6))
    assert summary.columns.counts.tolist() == in_memory.tolist()


def test_the_executors_run_the_model_in_its_own_environment(holdout, model, estimator, tmp_path):
    python, starts = tmp_path / "python", tmp_path / "starts"
    python.write_text(f'#!/bin/sh\necho $PPID >> "{starts}"\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    source = open_spark_table(SparkTable("events", filters={"day": DAY}))

    with open_scorer(model.directory, str(python)) as remote:
        summary = summarize_batch(source, remote, holdout.measurement)

    scores = estimator.predict_proba(BATCH[FEATURES].astype(float))
    np.testing.assert_allclose(summary.moments.score_sums, scores.sum(axis=0))
    assert len(set(starts.read_text().split())) > 1  # The driver and an executor.


def test_the_executors_total_each_segment(spark, model, estimator):
    rows = spark.table("events").selectExpr(
        "*", "CASE WHEN x > 2 THEN 'far' WHEN x > 0 THEN 'near' END AS shop"
    )
    known, batch = (
        CallableSource(lambda where=where: rows.where(where))
        for where in ("day = 'holdout'", "day <> 'holdout'")
    )
    holdout = score_holdout(known, model, Measurement(segment="shop"))

    totals = summarize_batch(batch, model, holdout.measurement).segments

    shops = np.select([BATCH["x"] > 2, BATCH["x"] > 0], ["far", "near"], "(missing)")
    expected = pd.DataFrame(estimator.predict_proba(BATCH[FEATURES].astype(float))).groupby(shops).sum()
    np.testing.assert_allclose(totals.sums, expected.loc[list(totals.segments.keys)])


def test_partitions_agree_on_types_and_the_driver_gets_few_results(spark):
    parts = open_spark_table(SparkTable("events")).reduce(
        Selection(columns=("visits.n", "label")),
        summarize=lambda tables: "".join({f"{table.schema.types};" for table in tables}).encode(),
        merge=b"".join,
    )
    per_partition = b"".join(parts).decode().split(";")[:-1]
    assert len(per_partition) == 7 > len(parts)
    assert set(per_partition) == {"[DataType(double), DataType(int64)]"}


def logged(frame):
    return CallableSource(lambda: frame).with_logged(LoggedPredictions("unused", prediction="label"))


def test_a_callable_may_return_a_data_frame_of_logged_predictions(spark, holdout):
    rows = spark.table("events").where("day <> 'holdout'")
    counts = summarize_batch(logged(rows), None, holdout.measurement).moments.counts
    assert counts.tolist() == np.bincount(BATCH["label"]).tolist()
    assert summarize_batch(logged(rows.where("x > 100")), None, holdout.measurement).rows == 0


def test_bad_rows_on_an_executor_give_a_plain_error(spark, holdout):
    rows = spark.range(10).selectExpr("id AS label")
    with pytest.raises(
        DataError, match=r"(?s)^a partition of the result of .* but the classes are \[0, 1, 2\]"
    ):
        summarize_batch(logged(rows), None, holdout.measurement)


def test_mistakes_in_the_description(spark, holdout, model):
    with pytest.raises(DataError, match=r"Spark table absent cannot be read: .*NOT_FOUND"):
        read_table(open_spark_table(SparkTable("absent")))
    with pytest.raises(DataError, match="Spark table events has no column 'y'"):
        read_table(open_spark_table(SparkTable("events")), columns=["y"])
    with pytest.raises(ConfigurationError, match="Remove shards"):
        summarize_batch(open_spark_table(SparkTable("events")), model, holdout.measurement, shard=(0, 2))


def test_the_spark_example_finds_the_day_that_shifted(spark, registry, run_dag, monkeypatch):
    fraud = Fraud(registry, name="fraud-spark")
    monkeypatch.setenv("FRAUD_DATA", str(fraud.folder))
    fraud.batch(SHIFTED, path="transactions/day=2026-01-01/0.parquet")
    fraud.batch(SOURCE, path="transactions/day=2026-01-02/0.parquet")
    spark.read.parquet(str(fraud.folder / "transactions")).createOrReplaceTempView("transactions")

    assert run_dag(example_dag("spark_gate"), day=1).state == "success"

    (run,) = fraud.registry.runs()
    assert fraud.registry.document(run, "weights")["prevalence"][1] == pytest.approx(SHIFTED, abs=0.06)
    assert fraud.aliases == {"champion": "1", "champion-challenger": "2"}
