"""The join as a gate's first run does it, in a process of its own. Prints JSON."""

import json
import sys
import time

import pyarrow.acero  # noqa: F401  Imported before the clock starts.

from airflow_labelshift.data import open_files
from airflow_labelshift.data.late import LateSource, total
from airflow_labelshift.data.source import Selection
from airflow_labelshift.stats.predictions import Measurement
from benchmarks.scale.measure import peak_megabytes

# As in a gate: the most rows of a batch that are scored, and the batches whose rows are held at once.
SAMPLE, GROUP = 50_000, 20


def main(folder: str, task: str) -> None:
    rows, outcomes = open_files(f"{folder}/scored"), open_files(f"{folder}/outcomes.parquet")
    late = LateSource(rows, "day", outcomes=outcomes, id="id", known_at="known_at")
    selection = Selection(columns=("id", "day", "score"), types={"id": "id"})
    measurement = Measurement((0, 1), label="label")
    start = time.process_time()
    survey = late.survey(selection, measurement, {})
    tally = dict(sorted(total(survey).items()))
    for at in range(0, len(tally) if task == "rows" else 0, GROUP):
        names = {day: day for day in list(tally)[at : at + GROUP]}
        late.read_all(selection, measurement, names, limit=SAMPLE, survey=survey)
    counts = [[each.rows, each.labelled] for each in tally.values()]
    print(json.dumps({"seconds": time.process_time() - start, "counts": counts, "peak_mb": peak_megabytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
