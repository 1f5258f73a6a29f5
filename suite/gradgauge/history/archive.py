"""asv's saved fault numbers, read back as cells."""

import json
import math
import re
from ast import literal_eval
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gradgauge.errors import UsageError
from gradgauge.history.benchmarks import FAULT
from gradgauge.history.faults import verdict_of
from gradgauge.results import Cell, Results
from gradgauge.results.comparison import compare


def read_archive(folder: Path) -> list[Results]:
    """One for each machine, environment and commit, oldest commit first.

    Each environment gives `machine`, `name`, `commit`, `date` and `torch`, which is None where asv did not
    record it.
    """
    try:
        benchmarks = json.loads((folder / "benchmarks.json").read_bytes())
        files = [path for path in sorted(folder.glob("*/*.json")) if path.name != "machine.json"]
        runs = [_run(json.loads(path.read_bytes()), benchmarks) for path in files]
    except (OSError, ValueError, LookupError) as error:
        raise UsageError(
            f"Cannot read the asv results in {folder} ({error}). Run `python -m gradgauge.history run`."
        ) from None
    return sorted(runs, key=lambda run: run.environment["date"])


def newest_regressions(runs: Sequence[Results]) -> Iterator[str]:
    """For each environment, the verdicts that are graver at the newest commit than when last seen."""

    def series(run: Results) -> tuple[str, str | None]:
        """One version of torch may come in several builds, which must not be held to each other."""
        return run.environment["torch"], run.environment.get("name")

    for torch, name in dict.fromkeys(map(series, runs)):
        *earlier, newest = (run for run in runs if series(run) == (torch, name))
        before = Results({}).with_rows(cell for run in earlier for cell in run.cells)
        for change in compare(before, newest).verdicts:
            if change.is_regression:
                cell = change.new
                yield (
                    f"torch {torch}, {newest.environment['commit'][:8]}: {cell.case_label}, {cell.backend}, "
                    f"{cell.probe}: {change.old.verdict} -> {cell.verdict}"
                )


def _run(saved: Mapping[str, Any], benchmarks: Mapping[str, Any]) -> Results:
    required = saved["requirements"].get("pytorch") or saved["requirements"].get("torch")
    environment = {
        "torch": required and re.split("[=+]", required)[0],
        "name": saved["env_name"],
        "machine": saved["params"]["machine"],
        "commit": saved["commit_hash"],
        "date": saved["date"],
    }
    return Results(environment, tuple(_cells(saved, benchmarks)))


def _cells(saved: Mapping[str, Any], benchmarks: Mapping[str, Any]) -> Iterator[Cell]:
    for name, columns in saved["results"].items():
        result, benchmark = dict(zip(saved["result_columns"], columns, strict=False)), benchmarks.get(name)
        if not (name.endswith(f".{FAULT}") and benchmark and benchmark["version"] == result.get("version")):
            continue
        (probes,) = result["params"]
        for probe, number in zip(probes, result["result"] or [None] * len(probes), strict=True):
            if number is not None and not math.isnan(number):  # the benchmark ran, and was selected
                yield Cell(
                    **benchmark["row"],
                    probe=literal_eval(probe),
                    verdict=verdict_of(number),
                    notes=tuple(benchmark["notes"]),
                )
