PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Many containers set this. The tests start hundreds of processes, and each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-cuda install-transformers4 demo test test-quick test-slow test-rare test-cuda gpu-check lint format docs

install: $(INSTALLED)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml setup.py constraints.txt $(wildcard csrc/*.h csrc/*/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The oldest torch and Triton that pyproject.toml accepts, without NVIDIA's libraries: tests/cuda stands in for those.
oldest = $(shell sed -n 's/^ *"$(1)>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST := .cuda/torch-$(call oldest,torch)-triton-$(call oldest,triton)
UNPACK := $(BIN)/python -m pip install --quiet --no-deps --no-compile --target

install-cuda: .cuda/lib/standin.so

$(OLDEST): | $(BIN)/python
	rm -rf .cuda
	$(UNPACK) .cuda/site torch==$(call oldest,torch) triton==$(call oldest,triton)
	$(UNPACK) .cuda/headers 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
	touch $@

.cuda/lib/standin.so: $(OLDEST) tests/cuda/build.py $(wildcard tests/cuda/library/*)
	$(BIN)/python tests/cuda/build.py .cuda

# Every folder that we write must load in transformers 4 too. tests/transformers4.py puts this first on the path.
install-transformers4: .transformers4/installed

.transformers4/installed: | $(BIN)/python
	rm -rf .transformers4
	$(UNPACK) .transformers4 'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface-hub==0.36.*'
	touch $@

demo: install
	sh demo/run.sh runs/demo

# These start more ranks than a machine has GPUs. gpu-check is what tests a GPU.
test test-quick test-slow test-rare: export CUDA_VISIBLE_DEVICES =

# The linters run beside pytest, which leaves the cores idle while it starts.
test: install install-transformers4
	$(MAKE) --jobs 2 --no-print-directory lint test-quick

test-quick: install install-transformers4
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: install install-transformers4
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not rare'

# One test at a time: the two largest need 27 GB together.
test-rare: install install-transformers4
	$(BIN)/pytest -m rare

test-cuda: install install-cuda
	CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 tests/cuda/with_cuda.sh pytest --numprocesses 2 --dist loadgroup tests/cuda
	CUDA_VISIBLE_DEVICES= tests/cuda/with_cuda.sh pytest --numprocesses 2 -m 'not rare' tests/distributed/test_compiled.py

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
