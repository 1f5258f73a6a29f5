"""The loop: find a fault, shrink it, and keep it if its cause is new."""

import shlex
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gradgauge.base.util.files import replace_file
from gradgauge.base.util.own_files import free_stem
from gradgauge.diagnosis.hunting.programs import Program, opinfo_templates
from gradgauge.diagnosis.hunting.trials import Trials, case_of
from gradgauge.diagnosis.repro.request import CellRequest
from gradgauge.errors import UsageError
from gradgauge.probes.first_order import IN_ANOTHER_RESULT
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE
from gradgauge.runner.control import CONTROL
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.output import OutputFolder
from gradgauge.runner.schedule import Schedule
from gradgauge.runner.specs import BackendSpec, CaseSpec, Pairing
from gradgauge.runner.worker import Returned

# The programs have one size, so `reshape` is left out.
_OTHERS = ("switch", "state", "training", "layout", "second_order", "aliasing", "forward_mode")
# `first_order` is drawn most often, since it needs the fewest compiles and has found the most faults.
PROBES = ("first_order",) * 12 + _OTHERS
_BATCH_SECONDS = 15.0
_CANDIDATES = 20  # about as many as shrinking one program takes


def faults_in(output: OutputFolder, backend: BackendSpec) -> list[Cell]:
    """Those in the folder, whichever seed found them."""
    with output.lock:
        stored = output.stored()
    cells = stored.cells if stored else ()
    return [cell for cell in cells if cell.backend == backend.name and "cause" in cell.evidence]


def _loses_a_link(cell: Cell) -> bool:
    return cell.evidence.get("faulty_call") == IN_ANOTHER_RESULT


@dataclass
class Hunt:
    """`verdicts` counts those of this run's programs."""

    backend: BackendSpec
    seed: int
    output: OutputFolder
    isolation: Isolation
    tell: Callable[[str], None]
    verdicts: Counter[Verdict] = field(default_factory=Counter)

    def run(self, seconds: float, programs: int | None, probes: tuple[str, ...]) -> None:
        """Go on where the last hunt with this backend and seed stopped."""
        trials = self._trials(probes)
        bookmark = self.output.folder / f".next-{self.backend.name}-{self.seed}"
        number = self._next_program(bookmark)
        deadline, last = time.monotonic() + seconds, number + programs if programs else None
        while (left := deadline - time.monotonic()) > 0 and number != last:
            for verdict in self._batch(trials, number, last, min(left, _BATCH_SECONDS)):
                if verdict.is_fault and verdict is not Verdict.ERROR:
                    self._look_into(trials, number, verdict)
                self.verdicts[verdict] += 1
                number += 1
                replace_file(bookmark, str(number).encode(), durable=True)
            tally = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.most_common())
            distinct = len(faults_in(self.output, self.backend))
            self.tell(f"{number} programs ({tally}). Distinct faults: {distinct}.")

    def _next_program(self, bookmark: Path) -> int:
        stored = bookmark.read_bytes().strip() if bookmark.exists() else b"0"
        if not stored.isdigit():
            self.tell(f"{bookmark} is damaged, so this seed starts again. Its faults are kept.")
        return int(stored) if stored.isdigit() else 0

    def _trials(self, chosen: tuple[str, ...]) -> Trials:
        control = CellRequest(CaseSpec(CONTROL), self.backend, "", self.isolation, 0)
        readiness = control.readiness()
        if reason := readiness.unavailable[0]:
            raise UsageError(f"{self.backend.name} is unavailable: {reason}")
        with self.output:
            self.output.add(Results(readiness.environment))
        probes = chosen or (("consistency",) if self.backend.name == BASELINE else PROBES)
        # A fault that the backend has on any model would end every program.
        unchosen = set(probes) - set(chosen)
        failing = [probe for probe in unchosen if replace(control, probe=probe).judge().verdict.is_fault]
        usable = [probe for probe in probes if probe not in failing] or probes
        self.tell(f"Probes: {', '.join(dict.fromkeys(usable))}.")
        return Trials(self.backend, self.seed, usable, control.in_worker(opinfo_templates))

    def _batch(self, trials: Trials, first: int, last: int | None, seconds: float) -> list[Verdict]:
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
            (journal := Path(folder, "verdicts")).touch()
            limited = replace(self.isolation, timeout=seconds + self.isolation.timeout)
            reply = limited.run("generated programs", partial(trials.run_from, first, last, seconds, journal))
            verdicts = list(map(Verdict, journal.read_text().split()))
        return verdicts if isinstance(reply, Returned) else [*verdicts, CellOutcome.on(reply).verdict]

    def _is_known(self, program: Program, probe: str) -> bool:
        """Whether it has all the statements that a known fault needs."""
        return any(
            cell.probe in (probe, "first_order") and program.templates >= set(cell.evidence["cause"])
            for cell in faults_in(self.output, self.backend)
        )

    def _repeats_a_link(self, cell: Cell) -> bool:
        """A backend that loses the links between its results does so whatever statements made them."""
        return _loses_a_link(cell) and any(map(_loses_a_link, faults_in(self.output, self.backend)))

    def _look_into(self, trials: Trials, number: int, verdict: Verdict) -> None:
        program, probe = trials.trial(number)
        if self._is_known(program, probe):
            return
        if verdict.is_silent_fault:
            patient = replace(self.isolation, timeout=_CANDIDATES * self.isolation.timeout)
            reply = patient.run("shrinking", partial(trials.shrunk, number, verdict))
            program = reply.value if isinstance(reply, Returned) else program
        elif verdict is Verdict.CRASH:
            program = trials.shrunk(number, verdict, self.isolation)
        with self.output.claim(f"the faults of {self.backend.name}"):
            if not self._is_known(program, probe):
                self._keep(program, probe)

    def _keep(self, program: Program, probe: str) -> None:
        """If it shows again from its case file, in a process of its own."""
        source = program.source().encode()
        (cases := self.output.folder / "cases").mkdir(exist_ok=True)
        stem = free_stem(
            f"{self.backend.name}_{zlib.crc32(source):08x}",
            lambda stem: not (other := cases / f"{stem}.py").exists() or other.read_bytes() == source,
        )
        is_new = not (file := cases / f"{stem}.py").exists()  # else it may be the case of an earlier fault
        replace_file(file, source)
        words = ["gradgauge", "check", str(file), "--backend", self.backend.name, "--probe", probe]
        pairing = Pairing(case_of(file), self.backend, (probe,), False, command=lambda _: shlex.join(words))
        found = Schedule(self.isolation, workers=1).run([pairing])
        (cell,) = found.cells
        if not cell.verdict.is_fault or cell.verdict is Verdict.ERROR or self._repeats_a_link(cell):
            return file.unlink() if is_new else None
        cell = replace(cell, evidence={**cell.evidence, "cause": sorted(program.templates)})
        with self.output:
            self.output.add(replace(found, cells=(cell,)))
        self.tell(f"{file}, {probe}: {cell.verdict}. {cell.detail}")
