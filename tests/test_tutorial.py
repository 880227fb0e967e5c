"""The tutorial, followed as a reader would: its commands in a shell, and its code in a Python prompt."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import airflow_labelshift
from airflow_labelshift.compat import AIRFLOW_VERSION
from tests.support.registry import Registry

pytestmark = [pytest.mark.slow, pytest.mark.skipif(AIRFLOW_VERSION < (3, 1), reason="it needs Airflow 3.1")]

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
SHOWN = re.compile(r"(?m)^(?:Day \d|Audit \d|  fraud|  champion's log-loss|  aliases): .*")
FIGURE = re.compile(r"\d\.\d\d")


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def printed(root):
    (set_up, read_the_dag), (dag, *session) = blocks("bash"), blocks("python")
    (root / "dag.txt").write_text(dag)
    (root / "session.txt").write_text("\n".join(session))
    # The prompt is stricter than a script about blank lines, and carries on after an error.
    prompt = "python -i < ../session.txt 2> ../prompt.log"
    script = "\n".join([set_up, "cp ../dag.txt dags/fraud_gate.py", read_the_dag, prompt])
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "MLFLOW"))
    }
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]])
    variables["PYTHONPATH"] = str(Path(airflow_labelshift.__file__).parents[1])
    done = subprocess.run(["bash", "-ec", script], cwd=root, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = (root / "prompt.log").read_text()
    assert not re.search(r"Traceback|SyntaxError", errors), errors
    return done.stdout


def test_it_prints_what_the_page_shows(printed):
    found, shown = ("\n".join(SHOWN.findall(text)) for text in (printed, "".join(blocks("text"))))

    assert shown == "".join(blocks("text")).strip()
    assert FIGURE.sub("#", found) == FIGURE.sub("#", shown)
    assert list(map(float, FIGURE.findall(found))) == pytest.approx(
        list(map(float, FIGURE.findall(shown))), rel=0.15, abs=0.03
    )


def test_each_correction_rests_on_what_the_page_says(printed, root):
    folder = root / "labelshift-tutorial"
    registry = Registry(f"sqlite:///{folder}/mlflow.db", root)
    _, shifted, confirmed, _, learnt, mended = registry.runs()

    bases = [registry.document(run, "verdict")["basis"] for run in (shifted, confirmed, learnt, mended)]

    assert bases == ["scores", "labels", "labels", "labels"]
    assert "labelled rows" in registry.document(mended, "outcome")["reason"]
