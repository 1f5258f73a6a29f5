"""Running pairings: cells side by side, then timings one at a time."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from gradgauge.errors import UsageError
from gradgauge.probes import EAGER_PROBES
from gradgauge.results import Cell, Measurement, Results, Row, Timing, Verdict
from gradgauge.results.rows import BASELINE
from gradgauge.runner import jobs
from gradgauge.runner.jobs import Readiness, Saved
from gradgauge.runner.locks import timing_turn
from gradgauge.runner.outcome import CellOutcome
from gradgauge.runner.specs import BackendSpec, CaseSpec, Pairing
from gradgauge.runner.timing import stretches_for_each
from gradgauge.runner.worker import Failed, Outcome, Refused, Returned

SLOW_INTERPRETER = "on the CPU, this fuser's kernels run in an interpreter, which did not finish in time"


class Executor(Protocol):
    def run(self, title: str, job: Callable[[], Any]) -> Outcome: ...

    def stop(self) -> None: ...


class Listener:
    """Hears of a run's progress, always on the thread that started the run."""

    def planned(self, steps: int) -> None:
        pass

    def advanced(self, title: str, found: Results | None) -> None:
        """A step has ended, with these new rows."""

    def failed(self, sentence: str) -> None:
        """A timing or a study could not be taken."""

    def answered(self, so_far: Results) -> None:
        """Each backend's first cell and its timing are known, and more cells follow."""


# Work for a thread. It returns what the scheduling thread should then do, which may be more work.
Task = Callable[[], Callable[[], Iterable["Task"]]]


@dataclass
class Schedule:
    """One run.

    Attributes:
        workers: How many cells run at once; with 0, all run on the calling thread.
        earlier: Rows that need not be found again.
        answers_early: The timings follow each backend's first cell, and not its last.
    """

    executor: Executor
    workers: int
    timing_seconds: float = 1.0
    listener: Listener = field(default_factory=Listener)
    earlier: Results | None = None
    answers_early: bool = False
    _later: list[Task] = field(default_factory=list)
    _ready: list[tuple[Pairing, dict[str, Any]]] = field(default_factory=list)

    _nans: dict[int, str | None] = field(default_factory=dict)  # by the id of the case
    _at_first_call: dict[int, Mapping[str, tuple[float, bool]]] = field(default_factory=dict)  # likewise
    _scratch: tempfile.TemporaryDirectory[str] = field(
        default_factory=lambda: tempfile.TemporaryDirectory(prefix="gradgauge-", ignore_cleanup_errors=True)
    )
    _pairings: Sequence[Pairing] = ()
    _environment: dict[str, Any] = field(default_factory=dict)
    _found: dict[tuple[str, ...], list[Row]] = field(default_factory=dict)  # by pair, like `_earlier`

    @property
    def results(self) -> Results:
        """What is known so far, also after an interruption."""
        rows = (row for alike in self._found.values() for row in alike)
        return _in_order(Results(self._environment).with_rows(rows), self._pairings)

    @cached_property
    def _earlier(self) -> dict[tuple[str, ...], list[Row]]:
        by_pair: dict[tuple[str, ...], list[Row]] = {}
        if earlier := self.earlier:
            for row in (*earlier.cells, *earlier.timings, *earlier.measurements):
                by_pair.setdefault(row.pair, []).append(replace(row, environment=earlier.environment_of(row)))
        return by_pair

    def run(self, pairings: Sequence[Pairing]) -> Results:
        self._pairings = pairings
        self.listener.planned(sum(len(p.probes) + p.timed + bool(p.studies) for p in pairings))
        by_case: dict[int, list[Pairing]] = {}
        for pairing in pairings:
            by_case.setdefault(id(pairing.case), []).append(pairing)
        try:
            self._drain([partial(self._look, group) for group in by_case.values()])
            order = {id(pairing): index for index, pairing in enumerate(pairings)}
            self._measure(sorted(self._ready, key=lambda entry: order[id(entry[0])]))
            if self._later:
                self.listener.answered(self.results)
                self._drain(self._later)
        except BaseException:
            self.executor.stop()
            raise
        finally:
            self._scratch.cleanup()
        return self.results

    def _generated(self, pairing: Pairing) -> Path:
        """Where a pairing's first cell leaves Inductor's code, for its other cells and its timing."""
        folder = Path(self._scratch.name)
        return folder / f"{folder.name}-{id(pairing)}"

    def _drain(self, tasks: list[Task]) -> None:
        if not self.workers:
            while tasks:
                tasks += tasks.pop(0)()()
            return
        with ThreadPoolExecutor(self.workers) as pool:
            try:
                running = {pool.submit(task) for task in tasks}
                while running:
                    finished, running = wait(running, return_when=FIRST_COMPLETED)
                    running |= {pool.submit(task) for future in finished for task in future.result()()}
            except BaseException:
                self.executor.stop()
                pool.shutdown(cancel_futures=True)
                raise

    def _add(
        self, title: str, environment: dict[str, Any], rows: Sequence[Row], *, is_new: bool = True
    ) -> None:
        found = Results(environment).with_rows(rows)
        self._environment = self._environment or environment
        carried = Results(self._environment).merged(found)
        for row in (*carried.cells, *carried.timings, *carried.measurements):
            self._found.setdefault(row.pair, []).append(row)
        self.listener.advanced(title, found if rows and is_new else None)

    def _look(self, group: list[Pairing]) -> Callable[[], Iterable[Task]]:
        case = group[0].case
        reply = self.executor.run(case.source.name, partial(jobs.look_at, case, [p.backend for p in group]))
        if isinstance(reply, Refused):
            raise UsageError(reply.message)
        if isinstance(reply, Failed):  # the case itself dies or hangs, and would in every cell
            described = self.executor.run("machine", partial(jobs.describe, case, case.device))
            environment = (
                described.value if isinstance(described, Returned) else {"device": case.device or "cpu"}
            )
            outcomes = [
                CellOutcome.on_eagers(reply, each.backend.name) if reply.in_eager else CellOutcome.on(reply)
                for each in group
            ]
            return lambda: self._settle_all(group, environment, outcomes)
        readiness: Readiness = reply.value
        self._nans[id(case)] = readiness.nan
        verdicts = [CellOutcome(Verdict.UNAVAILABLE, why) if why else None for why in readiness.unavailable]
        return lambda: self._settle_all(group, readiness.environment, verdicts)

    def _settle_all(
        self, group: list[Pairing], environment: dict[str, Any], foregone: Sequence[CellOutcome | None]
    ) -> Iterable[Task]:
        for pairing, outcome in zip(group, foregone, strict=True):
            self._ready.append((pairing, environment))
            missing = []
            for probe in pairing.probes:
                cell = _cell(pairing, environment, probe, outcome or CellOutcome(Verdict.INCONCLUSIVE))
                if kept := self._kept(cell, Cell):
                    self._add(_title(pairing, probe), environment, kept, is_new=False)
                elif outcome:
                    self._add(_title(pairing, probe), environment, [cell])
                else:
                    missing.append(probe)
            if missing:
                # The others wait for the first, which fills the cache of built kernels for them.
                yield partial(self._judge, pairing, environment, missing[0], missing[1:])

    def _kept(self, like: Row, kind: type[Row]) -> list[Row]:
        """The earlier rows that stand for this one."""
        alike = self._earlier.get(like.pair, ())
        return [row for row in alike if isinstance(row, kind) and row.key[: len(like.key)] == like.key]

    def _judge(
        self, pairing: Pairing, environment: dict[str, Any], probe: str, waiting: Sequence[str] = ()
    ) -> Callable[[], Iterable[Task]]:
        judge = partial(
            judge_in_worker,
            self.executor,
            pairing.case,
            pairing.backend,
            probe,
            is_isolated=self.workers > 0,
            at_first_call=self._at_first_call.get(id(pairing.case)),
            generated=self._generated(pairing),
        )
        outcome = judge(goes_on=probe in pairing.past_faults)
        if probe in pairing.past_faults and outcome.verdict in (Verdict.CRASH, Verdict.TIMEOUT):
            outcome = judge().ending_in(outcome)  # a silent fault before that would be lost with the process
        is_interpreted = (pairing.backend.name, environment["device"]) == ("fuser_nnc", "cpu")
        if is_interpreted and outcome.verdict is Verdict.TIMEOUT:
            outcome = CellOutcome.unjudged(SLOW_INTERPRETER)
        outcome = outcome.beside_nan(
            self._nans.get(id(pairing.case)), probe in EAGER_PROBES and pairing.backend.name == BASELINE
        )

        def then() -> Iterable[Task]:
            self._add(_title(pairing, probe), environment, [_cell(pairing, environment, probe, outcome)])
            if outcome.at_first_call:
                self._at_first_call.setdefault(id(pairing.case), outcome.at_first_call)
            rest: list[Task] = [partial(self._judge, pairing, environment, later) for later in waiting]
            self._later += rest if self.answers_early else []
            return [] if self.answers_early else rest

        return then

    def _measure(self, ready: Sequence[tuple[Pairing, dict[str, Any]]]) -> None:
        """A GPU should not idle while one core compiles, so its timings compile in batches and take turns."""
        for device, group in groupby(ready, key=lambda entry: entry[1]["device"]):
            at_once = self.workers if device.startswith("cuda") and self.workers else 1
            turns = Path(self._scratch.name, "turns") if at_once > 1 else None
            entries = list(group)
            timings = [x for entry in entries for x in self._timing(*entry, turns)]
            batches = [timings[start : start + at_once] for start in range(0, len(timings), at_once)]
            for batch in [*batches, *([x] for entry in entries for x in self._studies(*entry))]:
                with timing_turn(device):
                    self._drain(batch)

    def _cells_of(self, pairing: Pairing, environment: dict[str, Any]) -> list[Cell]:
        rows = self._found.get(Row(**pairing.identity(environment["device"])).pair, ())
        return sorted((x for x in rows if isinstance(x, Cell)), key=lambda x: pairing.probes.index(x.probe))

    def _timing(self, pairing: Pairing, environment: dict[str, Any], turns: Path | None) -> list[Task]:
        if not pairing.timed:
            return []
        job = partial(
            jobs.time_step,
            pairing.case,
            pairing.backend,
            self.timing_seconds,
            stretches_for_each(sum(each.timed for each, _ in self._ready)),
            next((x.compile_seconds for x in self._cells_of(pairing, environment) if x.compile_seconds), 0.0),
            self._generated(pairing),
            turns,
        )
        return self._if_due(pairing, environment, "timing", Timing, job)

    def _studies(self, pairing: Pairing, environment: dict[str, Any]) -> list[Task]:
        job = partial(jobs.run_studies, pairing.case, pairing.backend, pairing.studies)
        return self._if_due(pairing, environment, "studies", Measurement, job) if pairing.studies else []

    def _if_due(
        self,
        pairing: Pairing,
        environment: dict[str, Any],
        what: str,
        kind: type[Row],
        job: Callable[[], Any],
    ) -> list[Task]:
        """No task if an earlier run has these rows, or if the backend cannot run the case."""
        identity, cells = pairing.identity(environment["device"]), self._cells_of(pairing, environment)
        runs = not cells or any(cell.call_seconds or cell.verdict is Verdict.INCONCLUSIVE for cell in cells)
        failed = [x.probe for x in cells if x.verdict.is_loud_fault or SLOW_INTERPRETER in x.detail]
        runs = runs and "first_order" not in failed
        title, kept = _title(pairing, what), self._kept(Row(**identity), kind)
        if kept or not runs:
            self._add(title, environment, kept, is_new=not kept)
            return []

        def note(reply: Outcome) -> Iterable[Task]:
            if not isinstance(reply, Returned):
                self.listener.failed(f"{title}: {CellOutcome.on(reply).detail}")
            found = reply.value if isinstance(reply, Returned) else ()
            self._add(title, environment, [kind(**identity, **fields) for fields in found])
            return ()

        return [lambda: partial(note, self.executor.run(title, job))]


def judge_in_worker(
    executor: Executor,
    case: CaseSpec,
    backend: BackendSpec,
    probe: str,
    *,
    is_isolated: bool = True,
    goes_on: bool = False,
    at_first_call: Mapping[str, tuple[float, bool]] | None = None,
    generated: Path | None = None,
) -> CellOutcome:
    """Judge one cell. A backend that is saved goes on in a second process."""
    title = f"{case.source.name} {backend.name} {probe}"
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        job = partial(
            jobs.judge_cell,
            case,
            backend,
            probe,
            Path(folder) if is_isolated else None,
            goes_on=goes_on,
            at_first_call=at_first_call,
            generated=generated,
        )
        reply = executor.run(title, job)
        if isinstance(reply, Returned) and isinstance(reply.value, Saved):
            reply = executor.run(title, partial(job, saved=True))
    if isinstance(reply, Returned):
        return reply.value
    # Not a timeout: the backend's earlier calls may have used the time up.
    if isinstance(reply, Failed) and reply.in_eager and reply.kind == Verdict.CRASH:
        return CellOutcome.on_eagers(reply, backend.name)
    return CellOutcome.on(reply)


def _title(pairing: Pairing, what: str) -> str:
    return f"{pairing.case.source.name} {pairing.backend.name} {what}"


def _cell(pairing: Pairing, environment: dict[str, Any], probe: str, outcome: CellOutcome) -> Cell:
    findings = {**outcome.findings, "notes": (*pairing.case.notes, *outcome.findings.get("notes", ()))}
    return Cell(
        **pairing.identity(environment["device"]),
        probe=probe,
        use=pairing.case.use,
        verdict=outcome.verdict,
        detail=outcome.detail,
        command=pairing.command(probe) if pairing.command else None,
        **findings,
    )


def _in_order(results: Results, pairings: Sequence[Pairing]) -> Results:
    """Rows in the order of the plan, and not in the order in which they happened to finish."""
    rows = (*results.cells, *results.timings, *results.measurements)
    devices = {row.params["device"] for row in rows}
    pairs = [(Row(**each.identity(device)).pair, each.probes) for each in pairings for device in devices]
    keys = (key for pair, probes in pairs for key in (pair, *((*pair, probe) for probe in probes)))
    rank: dict[tuple[str, ...], int] = {key: index for index, key in enumerate(keys)}
    return Results(results.environment).with_rows(
        sorted(rows, key=lambda row: rank[row.key if isinstance(row, Cell) else row.pair])
    )
