PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
# pip compiles nothing, so modules are cached as they are imported. Else each process compiles torch.
unexport PYTHONDONTWRITEBYTECODE
# What also runs beside FedML, since it leans on numpy, which is 1.26 there.
CORE_TESTS := tests/codec tests/core/test_arrays.py tests/core/test_start.py \
	tests/core/test_stored_formats.py tests/policies/test_precision.py \
	tests/policies/test_equations.py tests/structure/test_local.py

.PHONY: demo test test-main lint figures reference

demo: .venv/.lab
	$(BIN)/fedahp demo

# The two environments are built and tested side by side.
test:
	$(MAKE) --jobs=3 --output-sync lint test-main test-fedml

# Tests of real Flower processes are few, long and often wait. By default xdist would run them last.
test-main: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --ignore=tests/fedml --numprocesses=3 \
		--dist=loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

figures: .venv/.dev
	$(BIN)/python -m tests.benchmarks.figures --data-dir $(DATA)

reference: .venv/.dev
	$(BIN)/python -m tests.reference

.venv/.lab: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[lab]'
	touch $@

.venv/.dev: .venv/.lab
	$(BIN)/pip install --quiet --no-compile --editable '.[lab,dev,flower,migrate]' 'flwr[simulation]'
	touch $@

include tests/fedml/fedml.mk
