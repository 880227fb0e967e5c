import json
import os
from base64 import b64encode
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.support.fraud import SHIFTED
from tests.support.gate_dags import gate_dag

pytestmark = pytest.mark.slow

SECRET = "planted/s3cret+pass"
SPELLINGS = [SECRET, quote(SECRET, safe=""), b64encode(f"me:{SECRET}".encode()).decode()]


@pytest.mark.parametrize("given_in", ["connection", "environment"])
def test_a_planted_password_reaches_nothing_that_is_stored_or_shown(
    served_fraud, proxy, run_dag, monkeypatch, capfd, caplog, given_in
):
    if given_in == "connection":
        fields = {"conn_type": "mlflow", "host": proxy.url, "login": "me", "password": SECRET}
        monkeypatch.setenv("AIRFLOW_CONN_MLFLOW_DEFAULT", json.dumps(fields))
    else:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url.replace("://", f"://me:{SPELLINGS[1]}@"))

    good = run_dag(gate_dag(served_fraud, served_fraud.batch(SHIFTED), promote=True))
    proxy.drops = lambda request: True
    failed = run_dag(gate_dag(served_fraud, served_fraud.batch(SHIFTED)), day=2)

    assert (good.state, failed.state) == ("success", "failed")
    assert good.xcom("promote", "links")["report"].startswith(proxy.url)
    assert all(request.headers["Authorization"] == f"Basic {SPELLINGS[2]}" for request in proxy.seen[-3:])
    files = [file for file in Path(os.environ["AIRFLOW_HOME"]).rglob("*") if file.is_file()]
    places = {
        "the output": "".join([*capfd.readouterr(), caplog.text]).encode(),
        "what was sent to MLflow": b"".join(request.path.encode() + request.body for request in proxy.seen),
        "Airflow's database and logs": b"".join(file.read_bytes() for file in files),
    }
    assert b"could not be reached" in places["the output"]
    assert [name for name, content in places.items() for text in SPELLINGS if text.encode() in content] == []
