"""A Spark session with two local workers, on loopback."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.mlflow_server import free_port, wait_until_logged

_VARIABLES = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}


def _settings(folder):
    return {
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


@contextmanager
def running_spark(folder):
    from pyspark.sql import SparkSession

    with mock.patch.dict(os.environ, _VARIABLES):
        session = SparkSession.builder.config(map=_settings(folder)).getOrCreate()
        try:
            yield session
        finally:
            session.stop()


@contextmanager
def running_connect_server(folder):
    """Yield the address of a Spark Connect server in a process of its own."""
    import pyspark

    port, log = free_port(), folder / "connect.log"
    settings = _settings(folder) | {
        "spark.driver.memory": "2g",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    command = [
        Path(pyspark.__file__).with_name("bin") / "spark-submit",
        *(word for name, value in settings.items() for word in ("--conf", f"{name}={value}")),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"),
    ]
    variables = {**os.environ, **_VARIABLES, "SPARK_HOME": str(Path(pyspark.__file__).parent)}
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        wait_until_logged("Spark Connect server started", server, log, name="Spark Connect", seconds=300)
        yield f"sc://127.0.0.1:{port}"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
