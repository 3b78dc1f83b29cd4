PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
DIFFSYNTH_VENV ?= .venv-diffsynth
DIFFSYNTH ?= diffsynth==2.1.12 torch==2.14.1 torchvision==0.29.1
SCAN_KERNELS ?= einops fla-core==0.6.2 mamba-ssm==2.3.2.post1
QUANTIZERS ?= bitsandbytes==0.51.0 optimum-quanto==0.2.7 torchao==0.18.0
NEWEST_VENV ?= .venv-newest
OLDEST_VENV ?= .venv-oldest
# What leans most on torch's insides.
BY_RELEASE := tests/sharded tests/*/test_*_compile.py tests/integrations/test_exactness.py \
	tests/integrations/test_compiled_blocks.py tests/test_package.py -k "not model_libraries"

BIN := $(VENV)/bin
READY := $(VENV)/.installed
IN_PLACE := PYTHONPATH="$(CURDIR)/python:$(CURDIR)/torch-ext$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

.PHONY: demo setup test test-install test-diffsynth test-stand-in test-newest test-oldest test-scan-kernels test-quantized lint bench profile gpu-check

demo: $(READY)
	$(BIN)/python examples/demo.py

setup: $(READY)

$(READY): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" -e ".[dev]"
	touch $@

test: $(READY)
	$(BIN)/python -m pytest

test-install: $(READY)
	$(BIN)/python -m pytest -m install

# diffsynth imports torchvision, which fixes the version of torch, so it has a venv of its own.
$(DIFFSYNTH_VENV)/.installed: Makefile pyproject.toml setup.py
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install $(DIFFSYNTH) pytest hypothesis -e ".[bench]"
	touch $@

# The import comes first because pytest would only skip.
test-diffsynth: $(DIFFSYNTH_VENV)/.installed
	$(<D)/bin/python -c "import diffsynth"
	$(<D)/bin/python -m pytest tests/dropin/test_dropin_diffsynth.py tests/dropin/test_dropin_wan_model.py

# That venv's torch is built for CUDA.
test-stand-in: $(DIFFSYNTH_VENV)/.installed
	$(<D)/bin/python -c "import diffusers, transformers"
	$(<D)/bin/python tests/stand_in_gpu/run.py -m pytest -m "gpu or stand_in" $(ARGS)

$(NEWEST_VENV)/.installed: tests/requirements-newest.txt
$(OLDEST_VENV)/.installed: tests/requirements-oldest.txt
$(NEWEST_VENV)/.installed $(OLDEST_VENV)/.installed: pyproject.toml setup.py
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -r $(filter %.txt,$^) expecttest hypothesis peft pytest \
		-e ".[diffusers,transformers]"
	touch $@

test-newest: $(NEWEST_VENV)/.installed
	$(<D)/bin/python -c "import diffusers, expecttest, torchao"
	$(<D)/bin/python -m pytest $(BY_RELEASE) $(ARGS)
	$(<D)/bin/python tests/stand_in_gpu/run.py -m pytest -m stand_in \
		tests/stand_in_gpu/test_communicator.py -k "priority or own_gpu"

test-oldest: $(OLDEST_VENV)/.installed
	$(<D)/bin/python -c "import diffusers, expecttest"
	$(<D)/bin/python -m pytest $(BY_RELEASE) $(ARGS)
	$(<D)/bin/python -m pytest tests/integrations -k compiled \
		--ignore tests/integrations/test_compiled_blocks.py

# Kept apart, since transformers would import them. Mamba's Triton source needs no build.
$(VENV)/scan-kernels/.installed: Makefile $(READY)
	MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE $(BIN)/python -m pip install --upgrade \
		--no-deps --no-build-isolation --target $(@D) $(SCAN_KERNELS)
	touch $@

test-scan-kernels: $(VENV)/scan-kernels/.installed
	PYTHONPATH="$(abspath $(<D))" $(BIN)/python -m pytest tests/recurrent/test_scan_libraries.py

# Kept apart too.
$(VENV)/quantizers/.installed: Makefile $(READY)
	$(BIN)/python -m pip install --upgrade --no-deps --target $(@D) $(QUANTIZERS)
	touch $@

test-quantized: $(VENV)/quantizers/.installed
	PYTHONPATH="$(abspath $(<D))" $(BIN)/python -c "import optimum.quanto, torchao"
	PYTHONPATH="$(abspath $(<D))" $(BIN)/python -m pytest tests/integrations/test_quantized.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python -m benchmarks.attention $(ARGS)

profile: $(READY)
	$(BIN)/python -m benchmarks.attention --nsys $(ARGS)

# Offline: runs the checkout on the Python at hand, and installs nothing.
gpu-check:
	@$(IN_PLACE) -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
		f"gpu-check needs a CUDA device, and torch {torch.__version__} finds none")'
	$(IN_PLACE) -m seqweave build
	$(IN_PLACE) -m pytest -m gpu -n auto --maxprocesses 8 --dist worksteal
	SEQWEAVE_BACKEND=native $(IN_PLACE) -m seqweave check --device cuda --share-gpu --speed
	$(IN_PLACE) -m benchmarks.kernels
	$(IN_PLACE) -m benchmarks.host
	$(IN_PLACE) -m benchmarks.blocks --modes eager
	$(IN_PLACE) -m benchmarks.one_rank
	$(IN_PLACE) -m benchmarks.sparse
	$(IN_PLACE) -m benchmarks.long_step
	$(IN_PLACE) -m benchmarks.longest --only Llama-8B --modes default --rows 65536 131072
