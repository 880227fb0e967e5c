"""A batch on a real Spark Connect server."""

import os
from unittest import mock

import numpy as np
import pytest

from airflow_labelshift import SparkTable
from airflow_labelshift.data import open_files
from airflow_labelshift.data.spark import open_spark_table
from airflow_labelshift.models.remote import open_scorer
from airflow_labelshift.stats.predictions import Measurement
from airflow_labelshift.steps.scoring import score_holdout, summarize_batch
from tests.support.fraud import LABEL, SHIFTED
from tests.support.spark import running_connect_server

pytestmark = pytest.mark.slow


@pytest.fixture
def remote(tmp_path):
    from pyspark.sql import SparkSession

    # A session notes in the environment that PySpark is now remote.
    with running_connect_server(tmp_path) as address, mock.patch.dict(os.environ):
        session = SparkSession.builder.remote(address).getOrCreate()
        yield address
        session.stop()


def test_a_model_larger_than_a_message_is_scored_on_the_executors(fraud, remote):
    folder, batch = fraud.registry.model_folder("fraud", "1"), fraud.batch(SHIFTED)
    (folder / "weights.bin").write_bytes(np.random.default_rng(0).bytes(130 * 2**20))
    table = open_spark_table(SparkTable(f"parquet.`{batch}`", config={"spark.remote": remote}))

    with open_scorer(folder, None) as model:
        measurement = score_holdout(open_files(fraud.holdout), model, Measurement(label=LABEL)).measurement
        there, here = (summarize_batch(source, model, measurement) for source in (table, open_files(batch)))

    assert there.moments.counts.tolist() == here.moments.counts.tolist()
    assert there.rows == 2000
