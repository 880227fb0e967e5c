"""A Spark session with two local workers, on loopback."""

import os
import sys
from contextlib import contextmanager
from unittest import mock


@contextmanager
def running_spark(folder):
    from pyspark.sql import SparkSession

    settings = {
        "spark.master": "local[2]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.network.timeout": "600s",
        "spark.python.authenticate.socketTimeout": "300s",
        # The optimising compiler costs more than it saves in a run this short.
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    with mock.patch.dict(os.environ, SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable):
        session = SparkSession.builder.config(map=settings).getOrCreate()
        try:
            yield session
        finally:
            session.stop()
