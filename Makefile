# Each target first makes or updates the virtual environment that it needs.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TENSORFLOW := .venv-tensorflow

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test test-tensorflow test-full docs bench gpu lint

demo: $(VENV)/installed-base
	$(BIN)/tilewright demo

test: lint
	$(BIN)/pytest -n 2

test-tensorflow: $(TENSORFLOW)/installed
	$(TENSORFLOW)/bin/pytest tests/saved_models

# Real models are tuned here, and tuning needs the cores to itself.
test-full: $(VENV)/installed-bench test test-tensorflow
	$(BIN)/pytest -m full
	$(TENSORFLOW)/bin/pytest tests/saved_models -m full

# Rewrites the manual's generated pages, and the output that its examples show.
docs: $(VENV)/installed-test
	REFRESH_GOLDEN=1 $(BIN)/pytest tests/docs

bench: $(VENV)/installed-bench $(VENV)/installed-openvino $(TENSORFLOW)/installed
	$(BIN)/python -m benchmarks.latency --threads 2
	$(BIN)/python -m benchmarks.latency --threads 2 --precision int16
	$(BIN)/python -m benchmarks.zoo all --threads 2
	$(BIN)/python -m benchmarks.operators --threads 2
	$(BIN)/python -m benchmarks.irregular
	$(BIN)/python -m benchmarks.interfaces --threads 2
	$(BIN)/python -m benchmarks.open_sizes --threads 2
	$(BIN)/python -m benchmarks.control_flow --threads 2
	$(BIN)/python -m benchmarks.converted --threads 2
	$(BIN)/python -m benchmarks.decoding --threads 2
	$(BIN)/python -m benchmarks.memory --threads 2
	$(BIN)/python -m benchmarks.compile_time --threads 2
	$(TENSORFLOW)/bin/python -m benchmarks.keras_models --threads 2

# This alone installs nothing: it needs a Python that has PyTorch built for CUDA, and works with no network.
gpu:
	$(PYTHON) -m benchmarks.gpu

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A stamp records an installation that finished, so an environment that was made by hand or left half done is completed.
$(VENV)/installed-test: EXTRAS := [test]
$(VENV)/installed-bench: EXTRAS := [test,bench]
$(TENSORFLOW)/installed: EXTRAS := [test-tensorflow]
$(TENSORFLOW)/installed: PIP_FLAGS := --no-compile
$(VENV)/installed-base $(VENV)/installed-test $(VENV)/installed-bench $(TENSORFLOW)/installed: pyproject.toml
	test -x $(@D)/bin/python || $(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip --version >/dev/null 2>&1 || $(@D)/bin/python -m ensurepip
	$(@D)/bin/python -m pip install --quiet $(PIP_FLAGS) --editable '.$(EXTRAS)'
	touch $@

# OpenVINO needs only NumPy. It is not in the bench extra, since pip would bring openvino-telemetry with it.
$(VENV)/installed-openvino: | $(VENV)/installed-bench
	$(BIN)/python -m pip install --quiet --no-deps openvino
	touch $@

.NOTPARALLEL:
