# Tests that need an environment of their own. See docs/deployment.md.
ELSEWHERE := test-oldest test-airflow-3.1 test-airflow-3.0 test-airflow-2.11 test-providers
.PHONY: test-versions $(ELSEWHERE)

UV_INSTALL = $(BIN)/uv pip install --quiet --python $(@D)
# Quick tests from each layer below the operators, for the libraries' lower bounds.
LAYER_SAMPLE := \
	tests/stats/test_estimate.py \
	tests/stats/test_detect.py \
	tests/stats/test_sample.py \
	tests/correction/test_comparison.py \
	tests/data/test_files.py \
	tests/data/test_delimited.py \
	tests/data/test_jsonlines.py \
	tests/data/test_sql.py \
	tests/report/test_page.py \
	tests/cli/test_check.py \
	tests/cli/test_app.py::test_help_loads_no_large_library
# A DAG run is slow on Airflow 3.0, so 3.0 and 2.11 get one whole loop, and what differs between versions.
AIRFLOW_SAMPLE := \
	tests/test_provider_info.py \
	tests/test_periods.py \
	tests/hooks/test_connections.py \
	tests/hooks/test_sources.py \
	tests/tracking/test_run_files.py
# uv fetches Python 3.13 where it finds none, but does not see the versions that pyenv has not activated.
PYTHON_3_13 ?= $(or $(lastword $(wildcard $(HOME)/.pyenv/versions/3.13.*/bin/python)),3.13)

test-all: test-versions

test-versions:
	$(MAKE) --jobs 2 --output-sync --keep-going $(ELSEWHERE)

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest --tb=short --show-capture=no -m versions
	.venv-oldest/bin/pytest --tb=short --show-capture=no -m "not slow and not versions" $(LAYER_SAMPLE)

test-airflow-3.1: .venv-airflow-3.1/ready
	.venv-airflow-3.1/bin/pytest --tb=short --show-capture=no -m versions

test-airflow-3.0 test-airflow-2.11: test-%: .venv-%/ready
	.venv-$*/bin/pytest --tb=short --show-capture=no -m versions $(AIRFLOW_SAMPLE)

test-providers: .venv-providers/ready
	.venv-providers/bin/pytest --tb=short --show-capture=no tests/hooks/test_databases.py

test-slow: .venv-mlflow-2/ready

# Every lower bound at once. What those need in turn is as it was when the youngest of them came out.
.venv-oldest/ready: pyproject.toml tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(UV_INSTALL) --exclude-newer 2025-06-13 --resolution lowest-direct --requirements pyproject.toml --editable .
	$(UV_INSTALL) --exclude-newer 2025-06-13 --group test
	@touch $@

# Airflow and what it needs as on the day after its release; then this package, with the newest libraries.
.venv-airflow-2.11/ready: RELEASE = --exclude-newer 2025-05-21 apache-airflow==2.11.0
.venv-airflow-3.0/ready: RELEASE = --exclude-newer 2025-08-30 apache-airflow==3.0.6
.venv-airflow-3.1/ready: RELEASE = --exclude-newer 2025-09-26 apache-airflow==3.1.0
.venv-airflow-3.1/ready: INTERPRETER = $(PYTHON_3_13)
.venv-airflow-%/ready: pyproject.toml requirements.lock tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(or $(INTERPRETER),3.11) $(@D)
	$(UV_INSTALL) $(RELEASE)
	$(BIN)/uv pip freeze --quiet --python $(@D) >$(@D)/pins.txt
	$(UV_INSTALL) --constraints $(@D)/pins.txt --editable . --group test
	@touch $@

# These providers limit libraries that the lock has at their newest.
.venv-providers/ready: pyproject.toml requirements.lock tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(UV_INSTALL) $$(grep '^apache-airflow==' requirements.lock) --editable . --group providers
	@touch $@

# Only a server runs here.
.venv-mlflow-2/ready: tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(UV_INSTALL) --exclude-newer 2025-06-13 mlflow==2.22.1 setuptools
	@touch $@
