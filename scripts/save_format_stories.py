"""Save MLflow as this release leaves it at points from which a later one must carry on.

Run it once for each new format version, from the repository's root: `python -m scripts.save_format_stories`.
"""

import json
import lzma
import os
import tempfile
from base64 import b64encode
from pathlib import Path
from unittest.mock import patch

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from airflow_labelshift.tracking.documents import FOLDER, SCHEMA_VERSION
from benchmarks.gate.switches import without
from tests.support.fraud import SHIFTED, SOURCE, Fraud, draw, ignoring_the_weights
from tests.support.gate_steps import Gate, run_gate
from tests.support.late import Days, unseen_fraud
from tests.support.registry import Registry
from tests.support.shell import labelshift

TARGET = Path(__file__).parents[1] / "tests" / "formats" / f"stories-v{SCHEMA_VERSION}.json.xz"


class KilledError(BaseException):
    pass


class Dying:
    """A client whose process dies as soon as it has called `method` with `argument`."""

    def __init__(self, client, method, argument):
        self.client, self.method, self.argument = client, method, argument

    def __getattr__(self, name):
        def last(*arguments, **options):
            result = getattr(self.client, name)(*arguments, **options)
            if self.argument in arguments:
                raise KilledError
            return result

        return last if name == self.method else getattr(self.client, name)


def half_done(fraud, until, *dies_at):
    gate = Gate(fraud, fraud.batch(SHIFTED), day=2).run(until=until)
    if dies_at:
        gate.wrap_client = lambda client: Dying(client, *dies_at)
        try:
            gate.run_task("promote")
        except KilledError:
            return
        raise AssertionError("The task did not die.")


def accept(fraud, share, day):
    fraud.move(run_gate(fraud, share, day, promote=False).result["new_version"])


def refresh(fraud):
    draw(400, SHIFTED, seed=7).to_parquet(fraud.holdout)


def learn(fraud):
    days = Days(fraud)
    days.run(2, unseen_fraud)
    days.run(3, unseen_fraud)


def answer(fraud):
    with patch.dict(os.environ, MLFLOW_TRACKING_URI=fraud.registry.uri):
        run_gate(fraud, SHIFTED, 2, promote=False)
        for verb in ("decline", "reset"):
            labelshift(f"{verb} gate --by ada --reason 'A campaign'")
        run_gate(fraud, SOURCE, 3, broken=True)
        labelshift("acknowledge gate --by ada")


STORIES = {
    "answered": answer,
    "learnt": learn,
    "unconfirmed": lambda f: run_gate(f, SHIFTED, 2, promote="confirmed"),
    "serving": lambda f: run_gate(f, SHIFTED, 2),
    "waiting": lambda f: run_gate(f, SHIFTED, 2, promote=False),
    "return waiting": lambda f: (run_gate(f, SHIFTED, 2), run_gate(f, SOURCE, 3, promote=False)),
    "rolled back": lambda f: (run_gate(f, SHIFTED, 2), f.move("1"), run_gate(f, SHIFTED, 3)),
    "return rolled back": lambda f: (run_gate(f, SHIFTED, 2), run_gate(f, SOURCE, 3), f.move("2")),
    "accepted": lambda f: (accept(f, SHIFTED, 2), accept(f, SOURCE, 3), run_gate(f, SOURCE, 4)),
    "lost": lambda f: run_gate(f, SHIFTED, 2, train_fn=ignoring_the_weights),
    "refreshed": lambda f: (refresh(f), run_gate(f, SHIFTED, 2)),
    "after fetch_model": lambda f: half_done(f, "fetch_model"),
    "after confusion_matrix": lambda f: half_done(f, "confusion_matrix"),
    "after test_shift": lambda f: half_done(f, "test_shift"),
    "after retrain": lambda f: half_done(f, "retrain"),
    "registered": lambda f: half_done(f, "retrain", "create_model_version", "fraud"),
    "previous set": lambda f: half_done(f, "retrain", "set_registered_model_alias", "champion-previous"),
    "alias moved": lambda f: half_done(f, "retrain", "set_registered_model_alias", "champion"),
}


def files_in(folder):
    found = (file for file in Path(folder).rglob("*") if file.is_file() and file.suffix != ".html")
    return {str(file.relative_to(folder)): b64encode(file.read_bytes()).decode() for file in found}


def dump(fraud):
    """Everything but the models' own files, which would not load under other libraries."""
    registry, client = fraud.registry, fraud.registry.client
    runs = [
        {"id": run.info.run_id, "tags": run.data.tags, "metrics": run.data.metrics}
        | {"files": files_in(Path(run.info.artifact_uri, FOLDER))}
        | {"models": [output.model_id for output in run.outputs.model_outputs]}
        for run in map(client.get_run, (run.info.run_id for run in registry.runs()))
    ]
    models = {
        model_id: Path(
            client.get_logged_model(model_id).artifact_location, FOLDER, "correction.json"
        ).read_text()
        for run in runs
        for model_id in run["models"]
    }
    versions = [client.get_model_version("fraud", number) for number in fraud.versions[1:]]
    return {
        "runs": runs,
        "models": models,
        "versions": [{"run_id": version.run_id, "tags": version.tags} for version in versions],
        "model_tags": client.get_registered_model("fraud").tags,
        "aliases": fraud.aliases,
    }


def main():
    saved = {}
    for name, story in STORIES.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            fraud = Fraud(Registry(f"sqlite:///{folder}/mlflow.db", folder))
            draw(400, SOURCE, seed=2).to_parquet(fraud.holdout)
            run_gate(fraud, SOURCE, 1)
            story(fraud)
            saved[name] = dump(fraud)
    with lzma.open(TARGET, "xt") as file:  # A released sample is never replaced.
        json.dump(saved, file)


if __name__ == "__main__":
    with without(
        "covariate shift"
    ):  # The holdout keeps the files small, and has too few rows to rule it out.
        main()
