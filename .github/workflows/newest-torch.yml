name: newest torch

on:
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contracts:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the newest torch
        run: python -m pip install --no-cache-dir torch
      - name: Install gradgauge, which must leave that torch alone
        run: |
          before=$(python -m pip freeze | grep '^torch==')
          python -m pip install --no-cache-dir ".[onnx,models]"
          test "$before" = "$(python -m pip freeze | grep '^torch==')"
      - name: Contracts
        run: python -m gradgauge.base.compat.contracts
