# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
CUDA_VENV ?= .venv-2.11
CUDA_TORCH ?= 2.11.0
NEWEST_VENV ?= .venv-2.14
NEWEST_TORCH ?= 2.14.1
CARD ?= h100
GPU_TESTS ?= gpu
TESTS ?= not thorough

BIN := $(VENV)/bin
INSTALL := DIST_EXTRA_CONFIG=$(abspath $(VENV))/setuptools.cfg $(BIN)/python -m pip install --quiet --constraint constraints.txt torch==$(TORCH)
IN_TWO := --numprocesses 2 --dist worksteal
# Tests spend their time tracing, on one core each. Idle OpenMP threads must sleep, or they starve the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest $(IN_TWO)
DRY_GPU := OMP_WAIT_POLICY=passive $(CUDA_VENV)/bin/python -m tools.dry_gpu --card $(CARD)
PACKAGE_READY := $(VENV)/.package-with-torch-$(TORCH)
TOOLS_READY := $(VENV)/.tools-with-torch-$(TORCH)

.PHONY: demo test test-thorough test-slow test-dry-gpu test-newest-torch test-slow-other-torches test-all try-gpu lint wheel-check
.PHONY: setup setup-all setup-cuda setup-newest

# Without transformers the demo says so and trains its built-in model, so a failed install is not an error.
demo: $(PACKAGE_READY)
	@$(BIN)/python -m pip show --quiet transformers 2>/dev/null || $(INSTALL) transformers || true
	$(BIN)/lowtide demo --model distilbert/distilgpt2 $(ARGS)

test: $(TOOLS_READY)
	$(PYTEST) -m '$(TESTS) and not slow and not gpu' $(ARGS)

test-thorough:
	$(MAKE) test TESTS=thorough

test-slow: $(TOOLS_READY)
	$(PYTEST) -m slow $(ARGS)

# The stand-in needs a CUDA build of torch, which gets an environment of its own.
test-dry-gpu: setup-cuda
	$(DRY_GPU) -m pytest $(IN_TWO) tests/gpu -m '$(GPU_TESTS) and not values' $(ARGS)
	$(DRY_GPU) --values -m pytest $(IN_TWO) tests/gpu -m '$(GPU_TESTS) and values' $(ARGS)

test-newest-torch:
	$(MAKE) test VENV=$(NEWEST_VENV) TORCH=$(NEWEST_TORCH) TESTS='not gpu'

test-slow-other-torches:
	$(MAKE) test-slow VENV=$(CUDA_VENV) TORCH=$(CUDA_TORCH)
	$(MAKE) test-slow VENV=$(NEWEST_VENV) TORCH=$(NEWEST_TORCH)

test-all: test test-thorough test-slow test-dry-gpu test-newest-torch

try-gpu: $(TOOLS_READY)
	$(BIN)/python tools/try_gpu.py $(ARGS)

lint: $(TOOLS_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy -p lowtide

wheel-check: $(TOOLS_READY)
	.ci/check-wheel $(BIN)/python $(TORCH)

setup: $(TOOLS_READY)

setup-all: setup setup-cuda setup-newest

setup-cuda:
	$(MAKE) setup VENV=$(CUDA_VENV) TORCH=$(CUDA_TORCH)

setup-newest:
	$(MAKE) setup VENV=$(NEWEST_VENV) TORCH=$(NEWEST_TORCH)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each environment builds the package's metadata in its own folder, so that several can be set up at once.
$(VENV)/setuptools.cfg: | $(BIN)/python
	@printf '[egg_info]\negg_base = %s\n' $(abspath $(VENV)) > $@

$(PACKAGE_READY): pyproject.toml constraints.txt | $(VENV)/setuptools.cfg
	$(INSTALL) --editable .
	@rm -f $(VENV)/.package-with-torch-* && touch $@

$(TOOLS_READY): $(PACKAGE_READY)
	$(INSTALL) --editable '.[dev]'
	@# Its own requirements bring in torchvision, which it does not use here and which fails beside a CPU-only torch.
	$(INSTALL) --no-deps curvlinops-for-pytorch
	@# Its own requirements bring in Triton, which only a CUDA build of torch has a use for.
	$(INSTALL) --no-deps liger-kernel
	@touch $@
