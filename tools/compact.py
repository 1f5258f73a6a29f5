"""Shrink a run's results for committing. A pass keeps only the tensor that came nearest to its allowance.

python tools/compact.py outputs/full [MORE ...] results/full.json
"""

import json
import sys
from dataclasses import replace
from functools import reduce
from pathlib import Path

from gradgauge import load_results
from gradgauge.results import Cell, Results, Row, Verdict, dumps
from gradgauge.results.rows import RELEASE

_DIGITS = 4


def _compact(cell: Cell) -> Cell:
    if cell.verdict is not Verdict.OK:
        return cell
    by_margin = sorted(cell.tensors, key=lambda tensor: tensor.error and tensor.error / tensor.allowance)
    evidence = {key: value for key, value in cell.evidence.items() if key != "judged"}
    return replace(cell, tensors=tuple(by_margin[-1:]), evidence=evidence)


def _without_release(row: Row) -> Row:
    """A file holds one release. Its rows then line up with those of the other files."""
    return replace(row, params={key: value for key, value in row.params.items() if key != RELEASE})


def write_compact(results: Results, target: Path) -> None:
    if len(results.by_release()) > 1:
        sys.exit(f"{target} can hold one release of torch, and these rows have several. Run each by itself.")
    results = Results(results.environment).with_rows(map(_without_release, results.rows))
    text = dumps(replace(results, cells=tuple(map(_compact, results.cells))))
    rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.{_DIGITS}g}"))
    # One row to a line, so that a diff shows which cells changed.
    rows = json.dumps(rounded, separators=(",", ":")).replace('{"scenario":', '\n{"scenario":')
    target.write_text(rows + "\n", encoding="utf-8")


if __name__ == "__main__":
    *sources, target = sys.argv[1:]
    write_compact(reduce(Results.merged, map(load_results, sources)), Path(target))
