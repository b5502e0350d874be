PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint benchmark

demo: $(VENV)/installed
	$(BIN)/lightning-seqpar demo

test: $(VENV)/installed
# Ranks often wait for each other or for a new process, so a second worker fills the cores.
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not exhaustive"

test-all: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed
	DS_BUILD_OPS=0 $(BIN)/pip install -q -c constraints.txt -e ".[benchmark]"
	$(BIN)/python -m tests.benchmarks $(ONLY)

$(VENV)/installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
# Only their models are tested. litgpt's pins clash with ours, and timm would bring torchvision.
	$(BIN)/pip install -q -c constraints.txt --no-deps litgpt timm
	touch $@
