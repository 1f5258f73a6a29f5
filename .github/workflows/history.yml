name: history

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: write # for the branch `history`

concurrency: history

jobs:
  history:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # asv places each result in the history of main, and the results lie on a branch
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: python -m pip install --no-cache-dir --constraint constraints.txt --editable ".[history,onnx]"
      - name: Measure and publish
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          python -m gradgauge.history run --machine github --branch history --show-stderr
      - name: Keep the results
        if: ${{ !cancelled() }} # a regression fails the step above, and belongs in the history too
        run: git push origin history
      - name: Draw the dashboard beside asv's site
        if: ${{ !cancelled() }}
        run: gradgauge report results/{torch-2.8,torch-2.14,torch-2.16,full,models-2.13,large}.json --output .asv/html/dashboard
      - name: Upload the site
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: history
          include-hidden-files: true
          path: |
            .asv/html
            results
