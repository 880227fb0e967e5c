"""Save what this release stores in MLflow, for the test that later releases can read it.

Run it once for each new format version, from the repository's root: `python -m scripts.save_format_sample`.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

from airflow_labelshift.tracking.documents import FOLDER, SCHEMA_VERSION
from benchmarks.gate.switches import without
from tests.support.fraud import SHIFTED, SOURCE, Fraud, draw
from tests.support.gate_steps import run_gate
from tests.support.registry import Registry

TARGET = Path(__file__).parents[1] / "tests" / "formats" / f"v{SCHEMA_VERSION}"


def main():
    TARGET.mkdir()  # A released sample is never replaced.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        registry = Registry(f"sqlite:///{folder}/mlflow.db", folder)
        fraud = Fraud(registry)
        draw(400, SOURCE, seed=2).to_parquet(fraud.holdout)
        for day, share in enumerate((SOURCE, SHIFTED), 1):
            run_gate(fraud, share, day)
        runs = registry.runs()
        for day, run in enumerate(runs, 1):
            files = registry.file(run, "")
            shutil.copytree(files, TARGET / f"day-{day}", ignore=shutil.ignore_patterns("report.html"))
        shutil.copy(registry.model_folder("fraud", "2") / FOLDER / "correction.json", TARGET)
        stored = {
            "runs": [{"id": r.info.run_id, "tags": r.data.tags, "metrics": r.data.metrics} for r in runs],
            "version_tags": registry.client.get_model_version("fraud", "2").tags,
            "model_tags": registry.client.get_registered_model("fraud").tags,
            "aliases": fraud.aliases,
        }
        (TARGET / "tags.json").write_text(json.dumps(stored, indent=1) + "\n")
        for file in TARGET.rglob("*.json"):
            file.write_text(file.read_text().replace(folder, ""))


if __name__ == "__main__":
    with without(
        "covariate shift"
    ):  # The holdout keeps the files small, and has too few rows to rule it out.
        main()
