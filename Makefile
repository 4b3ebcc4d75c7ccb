PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint generated

demo: .venv/installed
	$(BIN)/octfl demo

test: lint
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites jobs/ and docs/reference.md from app_configs/ and the code.
generated: .venv/installed
	$(BIN)/python -m tools.generate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
