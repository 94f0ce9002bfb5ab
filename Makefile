PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Many containers set this. The tests start hundreds of processes, and each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow gpu-check lint format docs

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard csrc/*.h csrc/*/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	sh demo/run.sh runs/demo

# These start more ranks than a machine has GPUs. gpu-check is what tests a GPU.
test test-slow: export CUDA_VISIBLE_DEVICES =

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# Installs nothing, since a GPU node may be offline: it uses .venv if there is one, or else your own environment.
gpu-check:
	$(PYTHON) -m megabpdec gpu-check

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python docs/config_reference.py > docs/config.md
