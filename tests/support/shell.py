"""The `labelshift` command as a shell would see it, and files to give it."""

import json
import shlex
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from airflow_labelshift.cli import main

SOURCE = 0.2


@dataclass(frozen=True)
class Answer:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)


def labelshift(line):
    """Run a command line in this process. Anything that would print a traceback is raised."""
    out, err = StringIO(), StringIO()
    arguments = patch.object(sys, "argv", ["labelshift", *shlex.split(line)])
    with arguments, redirect_stdout(out), redirect_stderr(err):
        try:
            main()
        except SystemExit as stop:
            return Answer(stop.code, out.getvalue(), err.getvalue())
    raise AssertionError("The command did not exit.")


def packages_imported_by(line):
    """Run a command line in a new process. Return its exit code and the top-level packages that it loaded."""
    command = [sys.executable, "-X", "importtime", "-m", "airflow_labelshift.cli", *shlex.split(line)]
    done = subprocess.run(command, capture_output=True, text=True)
    modules = [row.rpartition("|")[2] for row in done.stderr.splitlines() if row.startswith("import time:")]
    return done.returncode, {module.strip().partition(".")[0] for module in modules}


def mail(rows, share, seed):
    """Exactly `share` of the rows are spam. The scores are the true probabilities at the source's mix."""
    rng = np.random.default_rng(seed)
    is_spam = rng.permutation(np.arange(rows) < round(rows * share))
    links = rng.normal(size=rows) + 2 * is_spam
    score = expit(2 * links - 2 + logit(SOURCE))
    return pd.DataFrame(
        {
            "links": links,
            "kind": np.where(is_spam, "spam", "ham"),
            "p_ham": 1 - score,
            "p_spam": score,
            "guess": np.where(score > 0.5, "spam", "ham"),
        }
    )


def _refuse(constant):
    raise AssertionError(f"{constant} is not strict JSON")
