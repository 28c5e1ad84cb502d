TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv/torch-$(TORCH)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed

.PHONY: op-db demo images snapshots test lint

demo: $(INSTALLED)
	$(BIN)/gradwalk demo scan

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto

images: $(INSTALLED)
	$(BIN)/python docs/images/regenerate.py

snapshots: $(INSTALLED)
	$(BIN)/pytest -q tests/viz/ui/test_snapshots.py --snapshot-update

op-db: $(INSTALLED)
	GRADWALK_ALL_OP_DB=1 $(BIN)/pytest -q -s tests/core/test_pytorch_samples.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) -e '.[dev]'
	touch $@
