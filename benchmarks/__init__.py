"""Benchmarks, each run from the repository's root as `python -m benchmarks.<name>`."""

import os

# Set before any library loads, and inherited by peers. Idle threads spin, and would count as CPU time.
os.environ.update(
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    DO_NOT_TRACK="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    EVIDENTLY_DISABLE_TELEMETRY="1",
    NML_DISABLE_USAGE_LOGGING="1",
)
