TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv/torch-$(TORCH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

LOWEST := .venv/lowest

.PHONY: op-db demo images snapshots test test-lowest lint

demo: $(INSTALLED)
	$(BIN)/gradwalk demo scan

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto

# The snapshots are of the Textual that the `dev` extra pins.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -q -n auto --ignore tests/viz/ui/test_snapshots.py

images: $(INSTALLED)
	$(BIN)/python docs/images/regenerate.py

snapshots: $(INSTALLED)
	$(BIN)/pytest -q tests/viz/ui/test_snapshots.py --snapshot-update

op-db: $(INSTALLED)
	GRADWALK_ALL_OP_DB=1 $(BIN)/pytest -q -s tests/core/test_pytorch_samples.py tests/tracer/recorder/test_operator_samples.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright --pythonpath $(BIN)/python

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) -e '.[dev]'
	touch $@

$(LOWEST)/installed: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/pip install -q -r $(LOWEST)/requirements.txt -e .
	touch $@
