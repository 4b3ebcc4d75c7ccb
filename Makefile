PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

# Python compiles the modules that are used and keeps them, which is far quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint docs browser generated

demo: .venv/installed
	$(BIN)/octfl demo

# Every check but those that start other processes, need a data set or take long.
quick: lint
	$(PYTEST) --numprocesses 2 -m 'not nvflare and not browser and not real_scans and not slow'

# Three workers fill two cores, as the NVFlare tests spend time waiting.
test:
	$(MAKE) --jobs 2 lint docs browser
	$(PYTEST) --numprocesses 3

# The pages are tested in Chromium, and the main flow in Firefox if that can be had. This installs Debian's.
browser:
	command -v chromium || command -v chromium-browser || \
		{ $(AS_ROOT) apt-get update --quiet && $(AS_ROOT) apt-get install --quiet --yes --no-install-recommends chromium; }
	-command -v firefox-esr || command -v firefox || \
		{ $(AS_ROOT) apt-get update --quiet && $(AS_ROOT) apt-get install --quiet --yes --no-install-recommends firefox-esr; }

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual in build/site. A broken link fails it.
docs: .venv/installed
	$(BIN)/mkdocs build --strict

# Rewrites jobs/ and the generated pages of docs/reference/ from app_configs/ and the code.
generated: .venv/installed
	$(BIN)/python -m tools.generate

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
