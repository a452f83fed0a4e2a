PYTHON ?= python3
BIN := .venv/bin
# Linux gets torch's CUDA build by default. For the small one: make demo TORCH_INDEX=https://download.pytorch.org/whl/cpu
TORCH_INDEX ?=

.PHONY: demo test test-all test-quick gpu-check lint setup

demo: .venv/runtime-installed
	$(BIN)/python tools/demo.py

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile -m 'not thorough'

# Also more launchers and more exports. Run it before a release.
test-all: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist loadfile

# All tests that neither train nor export a model.
test-quick: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not slow and not thorough'

# All that CI can run only on CPUs. Run it before a long job on a new machine.
gpu-check: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.gpu_check

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/dev-installed

.venv/runtime-installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) torch torchvision
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[lite]"
	touch $@

.venv/dev-installed: .venv/runtime-installed
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[lite,mim,onnx,dev]"
	$(BIN)/python -m pip install -q -c constraints.txt --no-deps openvino  # it requires an older NumPy, and telemetry
	touch $@
