# The tests marked `versions`, in two more environments. See docs/deployment.md.
.PHONY: test-versions test-oldest test-airflow-3.1

UV_INSTALL = $(BIN)/uv pip install --quiet --python $(@D)
# Quick tests from each layer below the operators, for the libraries' lower bounds.
LAYER_SAMPLE := \
	tests/stats/test_estimate.py \
	tests/stats/test_detect.py \
	tests/correction/test_comparison.py \
	tests/data/test_files.py \
	tests/data/test_delimited.py \
	tests/data/test_jsonlines.py \
	tests/data/test_sql.py \
	tests/report/test_page.py \
	tests/cli/test_check.py \
	tests/cli/test_app.py::test_help_loads_no_large_library
# uv fetches Python 3.13 where it finds none, but does not see the versions that pyenv has not activated.
PYTHON_3_13 ?= $(or $(lastword $(wildcard $(HOME)/.pyenv/versions/3.13.*/bin/python)),3.13)

test-all: test-versions

test-versions:
	$(MAKE) --jobs 2 --output-sync --keep-going test-oldest test-airflow-3.1

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest --tb=short --show-capture=no -m versions
	.venv-oldest/bin/pytest --tb=short --show-capture=no -m "not slow and not versions" $(LAYER_SAMPLE)

test-airflow-3.1: .venv-airflow-3.1/ready
	.venv-airflow-3.1/bin/pytest --tb=short --show-capture=no -m versions

# Every lower bound at once. What those need in turn is as it was when the youngest of them came out.
.venv-oldest/ready: pyproject.toml tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(UV_INSTALL) --exclude-newer 2025-06-13 --resolution lowest-direct --requirements pyproject.toml --editable .
	$(UV_INSTALL) --exclude-newer 2025-06-13 --group test
	@touch $@

# Airflow and what it needs as on the day of its release; then this package, with the newest libraries.
.venv-airflow-3.1/ready: pyproject.toml requirements.lock tests/versions/targets.mk | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(PYTHON_3_13) $(@D)
	$(UV_INSTALL) --exclude-newer 2025-09-26 apache-airflow==3.1.0
	$(BIN)/uv pip freeze --quiet --python $(@D) >$(@D)/pins.txt
	$(UV_INSTALL) --constraints $(@D)/pins.txt --editable . --group test
	@touch $@
