"""Judging and shrinking programs. A worker takes many in a row, since most cost less than its start."""

import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from gradgauge.diagnosis.hunting.programs import Program, generate
from gradgauge.diagnosis.repro.minify.minifier import thinned
from gradgauge.probes import EAGER_PROBES
from gradgauge.results import Verdict
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.in_process import InProcess
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.schedule import Executor, judge_in_worker
from gradgauge.runner.specs import BackendSpec, CaseSpec

_WARMUP = 2


def case_of(file: Path) -> CaseSpec:
    return CaseSpec(FileSource(file.resolve(), "case", str(file)))


@dataclass(frozen=True)
class Trials:
    """The endless sequence of programs for one seed, each with one of the probes."""

    backend: BackendSpec
    seed: int
    probes: Sequence[str]
    ops: Sequence[str]

    def trial(self, number: int) -> tuple[Program, str]:
        chance = random.Random(f"{self.seed} {number}")
        program, probe = generate(chance, self.ops), chance.choice(self.probes)
        return program.for_consistency() if probe in EAGER_PROBES else program, probe

    def judge(self, program: Program, probe: str, executor: Executor) -> CellOutcome:
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            (file := Path(folder, "program.py")).write_text(program.source(), encoding="utf-8")
            case = replace(case_of(file), warmup=_WARMUP)
            return judge_in_worker(executor, case, self.backend, probe)

    def run_from(self, first: int, last: int | None, seconds: float, journal: Path) -> None:
        """Each verdict is written at once, so that a crash or a hang loses only its own program."""
        deadline = time.monotonic() + seconds
        for number in count(first):
            verdict = self.judge(*self.trial(number), InProcess()).verdict
            with journal.open("a") as file:
                print(verdict, file=file)
            if time.monotonic() > deadline or number + 1 == last:
                return

    def shrunk(self, number: int, verdict: Verdict, executor: Executor | None = None) -> Program:
        program, probe = self.trial(number)

        def keeps(**changes: object) -> bool:
            nonlocal program
            candidate = replace(program, **changes)  # type: ignore[arg-type]
            shows = self.judge(candidate, probe, executor or InProcess()).verdict is verdict
            program = candidate if shows else program
            return shows

        thinned(program.statements, lambda rest: keeps(statements=rest))
        thinned(program.results, lambda rest: keeps(results=rest))
        for place, statement in enumerate(program.statements):
            before, after = program.statements[:place], program.statements[place + 1 :]
            any(keeps(statements=[*before, plainer, *after]) for plainer in statement.plainer())
        thinned(program.statements, lambda rest: keeps(statements=rest))
        return program
