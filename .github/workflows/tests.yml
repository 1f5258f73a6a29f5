name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install
        # With Torch-TensorRT the tests build TensorRT engines, and with torch's Triton they compile GPU kernels.
        run: python -m pip install --constraint constraints.txt --editable ".[dev,history,onnx,sweep]" torch-tensorrt-rtx
      - name: TensorRT builds here
        # Without the library those tests would be skipped, and the job would still pass.
        run: gradgauge partition forces --build
      - name: Lint
        run: |
          ruff check
          ruff format --check
          lint-imports
      - name: Types
        if: matrix.python == '3.13'
        run: mypy
      - name: Tests
        run: pytest --numprocesses 2 --durations 40
      - name: Verdicts under asv
        run: python -m gradgauge.history check

  other-releases:
    # gradgauge rests on torch's internals, so the oldest, a middle and the newest recorded release get the tests too.
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.8.0", "2.11.0", "2.16.0"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - name: Install
        run: python -m pip install torch==${{ matrix.torch }} --editable ".[dev,history,onnx,sweep]"
      - name: Tests
        run: pytest --numprocesses 2 --durations 40 -rs
