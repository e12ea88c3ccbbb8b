PYTHON ?= python3
DATA ?= data
BIN := .venv/bin
# What also runs beside FedML, on numpy 1.26. The model zoo needs libraries that FedML does not.
CORE_TESTS := tests/core tests/policies tests/codec tests/structure \
	--ignore=tests/structure/test_pretrained.py \
	--deselect tests/structure/test_models.py::test_the_models_that_users_bring

.PHONY: demo test test-main lint figures reference

demo: .venv/.lab
	$(BIN)/fedahp demo

# The two environments are built and tested side by side.
test:
	$(MAKE) --jobs=2 --output-sync test-main test-fedml

test-main: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --ignore=tests/fedml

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
	$(BIN)/pip install --quiet --editable '.[lab]'
	touch $@

.venv/.dev: .venv/.lab
	$(BIN)/pip install --quiet --editable '.[lab,dev,flower,migrate]' 'flwr[simulation]'
	touch $@

include tests/fedml/fedml.mk
