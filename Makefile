PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/pip" install --quiet --disable-pip-version-check --editable
# The tests wait for a third of their time, so one more than the cores pays.
WORKERS ?= $(shell expr $$(nproc) + 1)
# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: .venv/.base
	PATH="$(BIN):$$PATH" sh examples/demo.sh

test: .venv/.dev
	"$(BIN)/pytest" --numprocesses $(WORKERS) --maxprocesses 4 $(ARGS)

lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: .venv/.dev
	"$(BIN)/python" -m benchmarks $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.base: setup.cfg pyproject.toml | .venv/bin/pip
	$(INSTALL) .
	touch $@

.venv/.dev: setup.cfg pyproject.toml | .venv/bin/pip
	$(INSTALL) '.[test,lint]'
	touch $@ .venv/.base
