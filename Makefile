PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraints requirements.lock --editable .
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-integration test-slow test-all lint lock

demo: .venv/has-package
	$(BIN)/labelshift demo

test: .venv/has-test
	$(PYTEST) -m "not slow and not integration"

test-integration: .venv/has-test
	$(PYTEST) -m "integration and not slow"

# Also needs PostgreSQL, Redis, Java and Chromium; see docs/development.md.
test-slow: .venv/has-test .venv/has-services .venv/has-kinds .venv/has-torch
	$(PYTEST) -m slow

test-all: test test-integration test-slow

lint: .venv/has-lint .venv/has-services
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: docs
docs: .venv/has-docs
	$(BIN)/mkdocs build --strict

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group test --group lint --group services --group kinds \
		--group docs --universal --python-version 3.11 --no-header --no-annotate --output-file requirements.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock uv

.venv/has-package: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL)
	@touch $@

# With pip, whose configuration may offer a CPU build. On Linux the default build is several gigabytes.
.venv/has-torch: | $(BIN)/uv
	$(BIN)/pip install --quiet --no-compile --constraint requirements.lock torch==2.13.0
	@touch $@

.venv/has-%: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --group $*
	@touch $@

-include docker/targets.mk
-include tests/versions/targets.mk
