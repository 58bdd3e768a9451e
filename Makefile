PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml $(wildcard kernels/moonvit3d_kernels/cpu/*.cpp kernels/moonvit3d_kernels/cpu/*.h)

.PHONY: demo test test-windows test-arm lint

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-windows test-arm:
	PYTHON=$(PYTHON) scripts/test_on.sh $(@:test-%=%)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[transformers,index,plot]'
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/demo-installed
