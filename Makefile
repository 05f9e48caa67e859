PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed
WORKERS ?= 2

.PHONY: setup demo test lint pytest wheel

setup: $(STAMP)

# torch goes in first and by version, so that pip takes a build that it has been set up to find, such as a CPU one.
$(STAMP): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt torch==2.13.0
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[all,dev]"
	touch $@

demo: $(STAMP)
	$(BIN)/python -m graphs.demo

test: $(STAMP)
	$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The workers share the cores, so idle threads must not spin. torch keeps its thread count, which some tests check.
pytest: $(STAMP)
	OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal

wheel: $(STAMP)
	$(BIN)/python .ci/check_wheel.py
