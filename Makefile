PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.lab
	$(BIN)/fedahp demo

test: lint
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.lab: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[lab]'
	touch $@

.venv/.dev: .venv/.lab
	$(BIN)/pip install --quiet --editable '.[lab,dev]'
	touch $@
