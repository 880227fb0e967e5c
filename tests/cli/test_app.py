import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.shell import SOURCE, labelshift, mail, packages_imported_by

CHECK = "check --holdout holdout.csv --target shifted.csv --label kind"
SCORED = f"{CHECK} --scores p_spam"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CHECK, "Say where the predictions come from"),
        (f"{SCORED} --model folder", "Use one way"),
        (f"{CHECK} --prediction kind", "as the true label and as the model's output"),
        (f"{CHECK} --scores p_ham,,p_spam", "different names with commas between"),
        (f"{CHECK} --scores p_spam,p_spam", "different names with commas between"),
        (f"{CHECK} --scores nope", "has no column 'nope'"),
        (f"{CHECK} --scores links", "outside 0 to 1"),
        (f"{CHECK} --scores p_ham,p_spam,links", "(3000, 3)"),
        (f"{CHECK} --model holdout.csv", "not a folder with an MLmodel file"),
        (f"{CHECK} --model models:/spam@champion", "MLFLOW_TRACKING_URI does not say"),
        (f"{CHECK} --model folder --target absent.csv", "No file matches absent.csv"),
        (f"{SCORED} --label absent", "has no column 'absent'"),
        (f"{SCORED} --positive-class eggs", "'eggs'"),
        (f"{SCORED} --source-prevalence 20%", "must be shares such as"),
        (f"{SCORED} --alpha 5", "above 0 and below 1"),
        (f"{SCORED} --metric f1", "log_loss"),
        (f"{SCORED} --costs 0,1,20,0", "must be JSON such as"),
        (f"{SCORED} --option delim", "must be KEY=VALUE"),
        (f"{SCORED} --option colour=red", "no reader option 'colour'"),
        (f"{SCORED} --report holdout.csv", "must be a .html or .htm file"),
        (f"{SCORED} --report absent/report.html", "not a folder that you can write to"),
        ("demo --dir .", "is not the demo's, so it was left alone"),
    ],
)
def test_a_mistake_is_one_message_and_no_result(line, message):
    answer = labelshift(line)

    assert (answer.code, answer.out) == (1, "")
    [error] = answer.err.splitlines()
    assert error.startswith("Error: ")
    assert message in error


@pytest.mark.parametrize("line", ["", "chek", "check --label kind", f"{SCORED} --alpha low", f"{SCORED} --x"])
def test_wrong_usage_is_never_taken_for_a_verdict(line):
    answer = labelshift(line)

    assert answer.code == 2
    assert "Usage: labelshift" in answer.err


def test_version():
    assert labelshift("--version").out == f"{version('airflow-labelshift')}\n"


def test_help_loads_no_large_library():
    code, packages = packages_imported_by("check --help")

    assert (code, "typer" in packages) == (0, True)
    assert not packages & {"airflow", "mlflow", "numpy", "pandas", "scipy", "matplotlib", "jinja2"}


def test_checking_columns_loads_neither_airflow_nor_mlflow():
    code, packages = packages_imported_by(f"{SCORED} --report report.html")

    assert (code, "scipy" in packages) == (3, True)
    assert not packages & {"airflow", "mlflow", "sklearn", "matplotlib"}


def test_a_class_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    rows = mail(500, SOURCE, seed=0).replace("spam", "sp\N{LATIN SMALL LETTER A WITH DIAERESIS}m")
    rows.to_csv(tmp_path / "mail.csv")
    line = "check --holdout mail.csv --target mail.csv --label kind --scores p_spam"

    output = subprocess.check_output(
        [sys.executable, "-m", "airflow_labelshift.cli", *line.split()],
        cwd=tmp_path,
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )

    assert rb"sp\xe4m" in output
