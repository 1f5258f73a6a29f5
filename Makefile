# `run`, `test` and `history` each set up .venv for themselves, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

TEST_EXTRAS := dev,history,onnx,sweep
ifeq ($(shell uname -sm),Linux x86_64)
TEST_EXTRAS := $(TEST_EXTRAS),tensorrt-rtx
endif

.PHONY: run test history gpu-wheels gpu

run: .venv/for-run
	$(BIN)/gradgauge run $(ARGS)

test: .venv/for-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

history: .venv/for-test
	$(BIN)/python -m gradgauge.history run $(ARGS)

gpu-wheels:
	tools/gpu-run wheels

gpu:
	tools/gpu-run $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/for-run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[onnx]"
	touch $@

.venv/for-test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$(TEST_EXTRAS)]"
	touch $@ .venv/for-run
