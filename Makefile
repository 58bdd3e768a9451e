PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml $(wildcard kernels/moonvit3d_kernels/cpu/*.cpp kernels/moonvit3d_kernels/cpu/*.h)

.PHONY: demo test lint

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py

test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[transformers,index,plot]'
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ .venv/demo-installed
