.PHONY: up

# Needs PostgreSQL, Redis and curl; see docs/deployment.md.
up: .venv/has-stack
	@exec $(BIN)/python docker/up.py

.venv/has-stack: pyproject.toml requirements.lock docker/requirements.txt | $(BIN)/uv
	$(INSTALL) --requirements docker/requirements.txt
	@touch $@
