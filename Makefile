# `run`, `test` and `history` each set up .venv for themselves, at the versions in constraints.txt.
# Its torch stays on a release that has TorchScript.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# On all cores, where pip uses one. Some of torch's files are for a later Python, which is no failure.
BYTECODE := $(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true

TEST_EXTRAS := dev,history,onnx,sweep
ifeq ($(shell uname -sm),Linux x86_64)
TENSORRT := torch-tensorrt-rtx
endif

# The judge, the compiler and the backends, without the commands and their processes.
QUICK := $(addprefix tests/,results util steps oracle hybrid objects joint backends test_errors.py) \
	--ignore tests/joint/test_rewrites.py --ignore tests/joint/test_epilogue.py \
	--ignore tests/oracle/test_planted_faults.py --ignore tests/oracle/test_replays.py

# Or each process would compile the package, and pytest the tests, anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick site contracts history gpu-wheels gpu gpu-results

run: .venv/for-run
	$(BIN)/gradgauge run $(ARGS)

test: .venv/for-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal --durations 40 $(ARGS)

quick: .venv/for-test
	$(BIN)/ruff check
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK) $(ARGS)

site: .venv/for-test
	$(BIN)/python tools/build_site.py outputs/site

# Under the newest torch, or under TORCH=2.15, in an environment that uv keeps apart from .venv.
contracts: $(BIN)/uv
	PYTHONPATH=suite $(BIN)/uv run --quiet --no-project --isolated --python $(BIN)/python \
		--with "torch$(if $(TORCH),==$(TORCH).*)" --with numpy --with onnxscript --with setuptools \
		python -m gradgauge.base.compat.contracts

history: .venv/for-test
	$(BIN)/python -m gradgauge.history run $(ARGS)

gpu-wheels:
	tools/gpu-run wheels

gpu:
	tools/gpu-run $(ARGS)

gpu-results: .venv/for-run
	$(BIN)/python tools/gpu_archive.py "$(FROM)"

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(INSTALL) uv

.venv/for-run: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[onnx]"
	$(BYTECODE)
	touch $@

# uv takes a third of pip's time. But only pip's settings may point to the build of torch that a machine wants.
.venv/for-test: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --no-deps torch
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
		--editable ".[$(TEST_EXTRAS)]" $(TENSORRT)
	$(BYTECODE)
	cp tests/rare_collections.pth .venv/lib/python3*/site-packages
	touch $@ .venv/for-run
