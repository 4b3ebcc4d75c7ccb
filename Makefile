PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --dist loadfile --no-loadscope-reorder
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(AS_ROOT) apt-get update --quiet && $(AS_ROOT) apt-get install --quiet --yes --no-install-recommends

# Python compiles the modules that are used and keeps them, which is far quicker than pip compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint docs browser orthanc proxy generated

demo: .venv/installed
	$(BIN)/octfl demo

# Every check but those that start other processes, need a data set or take long.
quick: lint
	$(PYTEST) --numprocesses 2 -m 'not nvflare and not browser and not pacs and not real_scans and not slow'

# Three workers fill two cores, as the NVFlare tests spend time waiting.
test:
	$(MAKE) --jobs 2 lint docs proxy
	$(PYTEST) --numprocesses 3

# The pages are tested in Chromium, and the main flow in Firefox if that can be had. This installs Debian's.
browser:
	command -v chromium || command -v chromium-browser || \
		{ $(APT_INSTALL) chromium; }
	-command -v firefox-esr || command -v firefox || \
		{ $(APT_INSTALL) firefox-esr; }

# `octfl data fetch` is tested against Debian's Orthanc, which the tests start on loopback with the help of a C compiler.
# The package's own service would listen on every interface, so it is masked first, and then stopped and disabled.
# It comes after the browsers because apt runs one installation at a time.
orthanc: browser
	command -v cc || { $(APT_INSTALL) gcc libc6-dev; }
	test -e /usr/sbin/Orthanc || { \
		$(AS_ROOT) mkdir -p /etc/systemd/system && $(AS_ROOT) ln -sf /dev/null /etc/systemd/system/orthanc.service && \
		$(APT_INSTALL) orthanc orthanc-dicomweb && \
		$(AS_ROOT) /usr/sbin/update-rc.d orthanc disable && $(AS_ROOT) /usr/sbin/invoke-rc.d orthanc stop; }
	test -e /usr/share/orthanc/plugins/libOrthancDicomWeb.so || { $(APT_INSTALL) orthanc-dicomweb; }

# A site's route through a proxy is tested on loopback. This package has the program alone, and starts no service.
proxy: orthanc
	command -v tinyproxy || { $(APT_INSTALL) tinyproxy-bin; }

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
