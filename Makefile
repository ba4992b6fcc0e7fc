PYTHON ?= $(shell command -v python3.11 || echo python3)
BIN := .venv/bin
INSTALLED := .venv/installed
ON_EACH_CORE := --numprocesses=auto --maxprocesses=6
# Some containers set it, and then each launch in a test or a benchmark compiles the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-finetune test-gpu test-hub test-keras test-slurm test-torch check bench bench-jobs other-frameworks lint install

run: $(INSTALLED)
	$(BIN)/python launch.py --gin_file=gin/digits.gin

# A process keeps some megabytes for each model that it has traced, so the tests run in two halves.
FIRST_HALF := tests/engine tests/keras_fit

test: lint test-finetune
	$(BIN)/pytest $(ON_EACH_CORE) --dist=worksteal $(FIRST_HALF)
	$(BIN)/pytest $(ON_EACH_CORE) --dist=worksteal $(addprefix --ignore=,$(FIRST_HALF))

# An overlay is a folder of the few packages that differ from .venv's. It goes first on PYTHONPATH.
# Its name ends in -packages, by which Epicycle tells a library's code from the user's.
OVERLAYS := $(CURDIR)/.overlays
OLDEST_KERAS := 3.13.0
NEWEST_KERAS := 3.16.0
FIT_TESTS ?= tests/keras_fit

test-keras: $(OVERLAYS)/keras-$(OLDEST_KERAS)-packages $(OVERLAYS)/keras-$(NEWEST_KERAS)-packages
	for overlay in $^; do \
	  PYTHONPATH=$$overlay $(BIN)/python -c "import keras; print('Keras', keras.__version__)" && \
	  PYTHONPATH=$$overlay $(BIN)/pytest $(ON_EACH_CORE) --dist=worksteal $(FIT_TESTS) || exit; \
	done

# KerasHub cannot be imported in .venv, where most of this file is skipped. It downloads no model.
test-finetune: $(OVERLAYS)/hub-packages
	PYTHONPATH=$< $(BIN)/python -c "import keras_hub"
	PYTHONPATH=$< $(BIN)/pytest $(ON_EACH_CORE) tests/tasks/test_finetune.py

test-hub: $(OVERLAYS)/hub-packages
	PYTHONPATH=$< $(BIN)/pytest tests/keras_fit/real_keras_hub.py tests/tasks/real_finetune.py

test-torch: $(OVERLAYS)/torch-packages
	PYTHONPATH=$< $(BIN)/pytest tests/keras_fit/real_torch.py

$(OVERLAYS)/torch-packages: | $(INSTALLED)
	rm -rf $@.partial
	$(BIN)/pip install --quiet --target $@.partial torch==2.13.0
	rm -rf $@.partial/setuptools* # TensorBoard needs .venv's older one.
	mv $@.partial $@

$(OVERLAYS)/keras-%-packages: | $(INSTALLED)
	rm -rf $@.partial
	$(BIN)/pip install --quiet --no-deps --target $@.partial keras==$*
	mv $@.partial $@

$(OVERLAYS)/hub-packages: tests/keras_fit/hub_overlay.txt | $(INSTALLED)
	rm -rf $@ $@.partial
	$(BIN)/pip install --quiet --no-deps --target $@.partial --requirement $<
	mv $@.partial $@

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/real_gpu.py
	$(BIN)/python -m benchmarks.gpu

test-slurm: $(INSTALLED)
	$(BIN)/pytest tests/slurm_job.py

check: lint
	$(BIN)/pytest $(ON_EACH_CORE) -m 'not launches'

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed --plot=docs/performance.png

bench-jobs: $(INSTALLED)
	$(BIN)/python -m benchmarks.jobs

other-frameworks:
	$(PYTHON) -m venv .venv-others
	.venv-others/bin/pip install --quiet torch==2.13.0 lightning jax optax

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(INSTALLED)

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
