name: history

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: history

jobs:
  history:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # asv places each result in the branch's history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install --no-cache-dir --editable ".[history]"
      - name: Restore earlier results
        uses: actions/cache/restore@v4
        with:
          path: results/asv/github
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-
      - name: Measure and publish
        run: python -m gradgauge.history run --machine github --show-stderr
      - name: Draw the dashboard beside asv's site
        if: ${{ !cancelled() }}
        run: gradgauge report results/full.json results/models-{2.8,2.14,2.13}.json --output .asv/html/dashboard
      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/cache/save@v4
        with:
          path: results/asv/github
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Upload the site
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: history
          include-hidden-files: true
          path: |
            .asv/html
            results
