"""The corpus of known faults from release to release, as the built-in records have it."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from gradgauge.report.changes import Changes
from gradgauge.report.runs import Run
from gradgauge.results import Cell, Results, Verdict
from gradgauge.runner.catalog import BUILT_IN, known_faults


def _recorded(file: Path, corpus: set[str]) -> Run:
    release = file.stem.split("-")[1]

    def cells() -> Iterator[Cell]:
        for case, backends in yaml.safe_load(file.read_bytes()).items():
            for backend, probes in backends.items() if case in corpus else ():
                for probe, verdict in probes.items():
                    command = f"gradgauge run scenario={case} backend={backend} probe={probe} torch={release}"
                    yield Cell(
                        scenario=case, backend=backend, probe=probe, verdict=Verdict(verdict), command=command
                    )

    return Run(release, Results({"torch": release, "device": "cpu"}, tuple(cells())))


def corpus_changes() -> Changes:
    corpus = set(known_faults())
    return Changes.of([_recorded(file, corpus) for file in (BUILT_IN / "verdicts").glob("torch-*-cpu.yaml")])
