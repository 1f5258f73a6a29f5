"""Results as CSV, for a spreadsheet or a data frame."""

import csv
import io
import json
from collections.abc import Iterable, Sequence

from gradgauge.report.labels import writable
from gradgauge.results import Results, Row

_IDENTITY = ("scenario", "backend", "params", "torch")
_TIMING_FIELDS = (
    "seconds",
    "eager_seconds",
    "compile_seconds",
    "calls_to_repay",
    "peak_bytes",
    "eager_peak_bytes",
)


def _field(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run such a field as a formula.
    return writable(f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value)


def _csv(results: Results, headings: Sequence[str], rows: Iterable[tuple[Row, Sequence[object]]]) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow((*_IDENTITY, *headings))
    for row, values in rows:
        params = json.dumps(row.params, sort_keys=True)
        identity = row.scenario, row.backend, params, results.environment_of(row).get("torch")
        writer.writerow(map(_field, (*identity, *values)))
    return stream.getvalue()


def cells_csv(results: Results) -> str:
    rows = ((cell, (cell.probe, cell.verdict.value, cell.detail, cell.command)) for cell in results.cells)
    return _csv(results, ("probe", "verdict", "detail", "command"), rows)


def timings_csv(results: Results) -> str:
    rows = (
        (
            timing,
            (
                timing.speedup,
                *timing.speedup_interval,
                results.objection(timing),
                *(getattr(timing, name) for name in _TIMING_FIELDS),
            ),
        )
        for timing in results.timings
    )
    return _csv(results, ("speedup", "speedup_low", "speedup_high", "no_win_because", *_TIMING_FIELDS), rows)
