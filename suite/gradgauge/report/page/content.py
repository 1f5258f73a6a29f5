"""All that the page says, as plain data. The script only lays it out."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from gradgauge.probes import PROBES
from gradgauge.report.changes import Changes
from gradgauge.report.commands import explain_command, repro_command
from gradgauge.report.corpus import corpus_changes
from gradgauge.report.figures.canvas import Picture
from gradgauge.report.labels import counted, is_ours, kind, machine, marked, speedup, times
from gradgauge.report.runs import Run
from gradgauge.report.summary import BackendSummary, CaseSummary, Summary
from gradgauge.report.terminal import duration
from gradgauge.results import Cell, Row
from gradgauge.results.rows import BASELINE
from gradgauge.results.uses import PROBES_OF_USE
from gradgauge.runner.catalog import Catalog, inline_scenarios, known_faults

Data = dict[str, Any]


def glossary() -> Data:
    names: Data = yaml.safe_load(Path(__file__).with_name("glossary.yaml").read_bytes())
    return {**names, "probes": PROBES}


def content(summary: Summary, changes: Changes, pictures: Sequence[Picture], runs: Sequence[Run]) -> Data:
    results = summary.results
    numbers = {cell.key: number for number, cell in enumerate(results.cells)}
    about = _descriptions({row.scenario for row in results.rows})
    return {
        "names": glossary(),
        "probesOfUse": PROBES_OF_USE,
        "backends": summary.columns,
        "unavailable": [name for name in summary.backends if name not in summary.columns],
        "rows": [_row(summary, block, numbers, about) for block in summary.blocks],
        "cells": [_cell(cell, results.environment_of(cell)) for cell in results.cells],
        "changes": _changes(changes, {}) if changes.columns[1:] else None,
        "corpus": _changes(corpus_changes(), {name: x.get("report") for name, x in known_faults().items()}),
        "files": [run.label for run in runs],
        "figures": [{**asdict(picture.topic), "file": picture.name} for picture in pictures],
        "measurements": [
            [summary.labels.both(row), row.detail or f"{row.name}: {row.value:.3g} {row.unit}"]
            for row in results.measurements
        ],
        "machine": [[k, _fact(x)] for k, x in results.environment.items() if not k.endswith("packages")],
    }


def _descriptions(scenarios: set[str]) -> dict[str, str | None]:
    catalog, inline = Catalog(), inline_scenarios()
    found = {name: inline[name].get("summary") for name in scenarios & inline.keys()}
    return found | {
        name: catalog.scenario(name).summary for name in scenarios & catalog.files("scenario").keys()
    }


def _fact(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_fact, value)) or "none"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _address(row: Row) -> str:
    """It names every param, so that it does not depend on which other rows the page has."""
    params = sorted((key, x) for key, x in row.params.items() if key not in ("variant", "options"))
    return ",".join([row.case_label, *(f"{key}:{value}" for key, value in params)])


def _row(
    summary: Summary, block: CaseSummary, numbers: Mapping[Any, int], about: Mapping[str, str | None]
) -> Data:
    some, winner = block.lines[0].row, block.winner
    shares = [x for line in block.lines if line.standing and (x := line.standing.timing.product_share)]
    return {
        "id": _address(some),
        "label": block.case,
        "family": summary.labels.case(some, without="size"),
        "size": str(some.params.get("size", "")),
        "use": block.use,
        "about": about.get(some.scenario),
        "products": f"{sorted(shares)[len(shares) // 2]:.0%}" if shares else None,
        "winner": winner,
        "ties": block.ties,
        "claim": block.claim if winner else f"{summary.pick(block).capitalize()}.",
        "squares": [_square(summary, line, block.use, numbers) for line in block.lines],
    }


def _square(summary: Summary, line: BackendSummary, use: str | None, numbers: Mapping[Any, int]) -> Data:
    gravest, needed = line.gravest, PROBES_OF_USE.get(use or "", ())
    judged = [cell.probe for cell in line.basis if cell.verdict.is_judged]
    beyond = [cell for cell in line.cells.values() if cell not in line.basis]
    timing = line.standing.timing if line.standing else None
    return {
        "backend": line.backend,
        "name": line.row.backend,
        "ours": is_ours(line.row.backend),
        "kind": kind(gravest.verdict) if gravest else "unjudged",
        "mark": marked(gravest.verdict) if gravest else "· not judged",
        "objection": summary.results.objection(line.row),
        "failing": [cell.probe for cell in line.gravest_first if cell.verdict.is_fault],
        "restsOn": f"{len(judged)} of {len(needed)} probes" if needed else counted(len(judged), "probe"),
        "unjudged": [probe for probe in needed if probe not in judged],
        "basis": [numbers[cell.key] for cell in line.gravest_first],
        "beyond": [numbers[cell.key] for cell in beyond],
        "own": [numbers[cell.key] for cell in line.cells.values()],
        "faster": line.is_faster,
        "times": timing and ("1x" if timing.backend == BASELINE else times(timing)),
        "speedup": timing.speedup if timing and 0 < timing.speedup < math.inf else None,
        "payback": timing and line.is_faster and _payback(timing.calls_to_repay, timing.compile_seconds),
        "timing": list(_timing(summary, line)),
    }


def _payback(calls: int | None, seconds: float) -> str | None:
    return (
        f"Compiling takes {duration(seconds)}, and pays back after {counted(calls, 'step')}."
        if calls
        else None
    )


def _timing(summary: Summary, line: BackendSummary) -> Iterator[tuple[str, str]]:
    if line.standing is None:
        return
    timing = line.standing.timing
    yield "Speed-up over eager (95% interval)", speedup(timing)
    yield "One step", duration(timing.seconds)
    yield "Eager's step, in the same rounds", duration(timing.seconds * timing.speedup)
    if timing.backend != BASELINE:
        yield "Compiling", duration(timing.compile_seconds)
    if timing.peak_bytes is not None:
        eagers = f", against eager's {timing.eager_peak_bytes / 2**20:.3g}" if timing.eager_peak_bytes else ""
        yield "Peak memory", f"{timing.peak_bytes / 2**20:.3g} MiB{eagers}"
    if timing.product_share is not None:
        yield "Matrix products in eager's step", f"{timing.product_share:.0%}"
    yield "Timed with", machine(summary.results.environment_of(timing))


def _cell(cell: Cell, environment: Mapping[str, Any]) -> Data:
    commands = {
        "Run it again": cell.command,
        "Find the cause and a remedy": explain_command(cell),
        "Write it as a script": repro_command(cell),
    }
    facts = [
        (f"compiled {key} runs" if key in ("forward", "backward") else key.replace("_", " "), _fact(value))
        for key, value in cell.evidence.items()
        if key != "faults"
    ]
    faults = [each.get("sentence") for each in cell.evidence.get("faults", ()) if isinstance(each, dict)]
    return {
        "probe": cell.probe,
        "size": str(cell.params.get("size", "")),
        "verdict": cell.verdict.value,
        "kind": kind(cell.verdict),
        "mark": marked(cell.verdict),
        "detail": cell.detail,
        "notes": [*(str(sentence) for sentence in faults if sentence != cell.detail), *cell.notes],
        "commands": [pair for pair in commands.items() if pair[1]],
        "facts": [("measured with", machine(environment)), *facts],
        "tensors": [
            (x.name, f"{x.error:.2g}{'' if x.error <= x.allowance else ' ✗ beyond'}", f"{x.allowance:.2g}")
            for x in cell.tensors
        ],
    }


def _changes(changes: Changes, reports: Mapping[str, str | None]) -> Data:
    versions = changes.versions
    steps = Counter((later, way) for row in changes.rows for (_, later), way in row.steps.items())
    return {
        "headline": changes.headline,
        "versions": versions,
        "tally": [
            [f"{versions[n - 1]} to {versions[n]}", steps[n, "worse"], steps[n, "better"]]
            for n in range(1, len(versions))
        ],
        "rows": [
            {
                "name": changes.name(row.latest),
                "report": reports.get(row.latest.scenario),
                "cells": [each and _cell(*each) for each in row.found],
                "ways": {later: way for (_, later), way in row.steps.items()},
            }
            for row in changes.cells
        ],
        "slower": list(changes.of_speeds("worse")),
        "faster": list(changes.of_speeds("better")),
        "notCompared": changes.not_compared,
    }
