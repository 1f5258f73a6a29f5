"""Verdicts, timings and measurements, and what may be concluded from them."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from html import escape
from typing import Any, TypeVar

from gradgauge.results.uses import PROBES_OF_USE

BASELINE = "eager"
# Keys of a cell's evidence: the user's reason for accepting its faults, and where eager's gradients hold NaN.
ACCEPTED, NAN = "accepted", "nan"
EAGER_IS_WRONG, KNOWN_FAULT = "eager_is_wrong", "known_fault"
RELEASE = "torch"  # the param of a row whose release of torch was asked for
_SIZE_FOR_VERDICTS = "small"


class Verdict(str, Enum):
    OK = "ok"
    WRONG = "wrong"
    DROPPED = "dropped"
    SPURIOUS = "spurious"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    NOT_COMPILED = "not_compiled"
    UNAVAILABLE = "unavailable"
    INCONCLUSIVE = "inconclusive"

    def __str__(self) -> str:
        return self.value

    @property
    def is_silent_fault(self) -> bool:
        return self in (Verdict.WRONG, Verdict.DROPPED, Verdict.SPURIOUS)

    @property
    def is_loud_fault(self) -> bool:
        return self in (Verdict.ERROR, Verdict.CRASH, Verdict.TIMEOUT)

    @property
    def is_fault(self) -> bool:
        return self.is_silent_fault or self.is_loud_fault

    @property
    def is_judged(self) -> bool:
        return self is Verdict.OK or self.is_fault


def packages_of(environment: Mapping[str, Any]) -> dict[str, str]:
    """Each recorded package's version. Earlier files record none."""
    listed = environment.get("packages")
    return {name: str(version) for name, version in listed.items()} if isinstance(listed, Mapping) else {}


def local_packages_of(environment: Mapping[str, Any]) -> list[str]:
    listed = environment.get("local_packages")
    return list(map(str, listed)) if isinstance(listed, list) else []


def in_release_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)]


@dataclass(frozen=True, kw_only=True)
class Row:
    """What every row has. Without an `environment` of its own, it has the document's.

    `params` holds the size, dtype, seed, device and variant, the backend's `options`, and a named release
    under `torch`. With the `scenario`, the `backend` and a cell's probe, it identifies the row.
    """

    scenario: str
    backend: str
    params: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, Any] | None = None

    @property
    def pair(self) -> tuple[str, str, str]:
        """Shared by the cells and the timing of one scenario and backend at one set of params."""
        return self.scenario, self.backend, json.dumps(self.params, sort_keys=True)

    @property
    def key(self) -> tuple[str, ...]:
        """Identifies the row when runs are merged, resumed or compared."""
        return self.pair

    @property
    def release(self) -> str | None:
        return str(self.params[RELEASE]) if RELEASE in self.params else None

    @property
    def key_in_any_release(self) -> tuple[str, ...]:
        return replace(self, params={key: value for key, value in self.params.items() if key != RELEASE}).key

    @property
    def case_label(self) -> str:
        """The scenario with its variant."""
        variant = self.params.get("variant")
        return f"{self.scenario}/{variant}" if variant else self.scenario


@dataclass(frozen=True)
class TensorError:
    """A tensor's distance from the reference, and what rounding allows, where the two come closest."""

    name: str
    error: float
    allowance: float


@dataclass(frozen=True, kw_only=True)
class Cell(Row):
    """The `verdict` of one `probe`.

    Attributes:
        detail: The verdict's sentence.
        notes: Further sentences, such as on calls that were skipped.
        evidence: What a pass rests on, or the `faulty_call` and the `faults`, each with `call` and `tensors`.
        tensors: The 16 that come nearest to their tolerance, each with `name`, `error` and `allowance`.
        call_seconds: Each call's name and time, under observation.
        compile_seconds: The time to compile.
        command: The command that repeats it.
        use: The use whose probes decide whether the backend is right.
    """

    probe: str
    verdict: Verdict
    detail: str = ""
    notes: tuple[str, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    tensors: tuple[TensorError, ...] = ()
    call_seconds: tuple[tuple[str, float], ...] = ()
    compile_seconds: float | None = None
    command: str | None = None
    use: str | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return (*self.pair, self.probe)


@dataclass(frozen=True, kw_only=True)
class Timing(Row):
    """A backend's step beside eager's.

    Attributes:
        seconds: The median step.
        speedup: The median of the `rounds`' ratios.
        speedup_interval: Its 95% interval, for the machine as it was during the timing.
        compile_seconds: The run's first compile, with no cached graph, and built kernels as they were found.
        eager_seconds: `seconds` times the speed-up.
        calls_to_repay: The steps after which the time saved equals that of compiling.
        peak_bytes: The most that a step adds to torch's allocator, as `eager_peak_bytes` is for eager.
            An engine's own memory is not counted, nor is a CUDA graph's pool.
        threads: torch's threads.
        sway: The share by which the speed-up differs between the quickest and the slowest third of the
            rounds, beyond chance.
        tf32: Whether both sides could round to TF32, by the engine's option or else by torch's switch.
        product_share: The share of eager's step that matrix products, convolutions and attention take.
    """

    seconds: float
    speedup: float
    speedup_interval: tuple[float, float]
    compile_seconds: float
    eager_seconds: float | None = None
    calls_to_repay: int | None = None
    peak_bytes: int | None = None
    eager_peak_bytes: int | None = None
    rounds: int | None = None
    threads: int | None = None
    sway: float | None = None
    tf32: bool | None = None
    product_share: float | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement(Row):
    """A figure that a scenario takes besides its timing: a `name`, `value`, `unit`, `detail` and `data`."""

    name: str
    value: float
    unit: str
    detail: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, ...]:
        return (*self.pair, self.name)


@dataclass(frozen=True)
class Standing:
    """A timing, and the reason why its speed is no win, if there is one."""

    timing: Timing
    objection: str | None


AnyRow = TypeVar("AnyRow", bound=Row)


@dataclass(frozen=True)
class Results:
    environment: Mapping[str, Any]
    cells: tuple[Cell, ...] = ()
    timings: tuple[Timing, ...] = ()
    measurements: tuple[Measurement, ...] = ()

    def _repr_html_(self) -> str:
        """For a notebook: a row for each case and backend, with its verdicts and its speed-up."""
        probes = list(dict.fromkeys(cell.probe for cell in self.cells))
        speeds: dict[tuple[str, ...], str] = {
            x.pair: f"{x.speedup:.2f}x" + ", no win" * bool(self.objection(x)) for x in self.timings
        }

        def entry(text: str, title: str = "") -> str:
            return f'<td title="{escape(title)}">{escape(text)}</td>'

        rows = [
            "".join(
                f"<th>{escape(x)}</th>" for x in ("case", "backend", *probes, *["speed-up"] * bool(speeds))
            )
        ]
        for pair, cells in self._cells_by_pair.items():
            found = {cell.probe: entry(cell.verdict.value, cell.detail) for cell in cells}
            verdicts = [found.get(probe, entry("")) for probe in probes]
            speed = [entry(speeds.get(pair, ""))] * bool(speeds)
            rows.append("".join([entry(cells[0].case_label, pair[2]), entry(pair[1]), *verdicts, *speed]))
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"

    def environment_of(self, row: Row) -> Mapping[str, Any]:
        return row.environment or self.environment

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.cells, *self.timings, *self.measurements)

    def by_release(self) -> list["Results"]:
        """A part for each version of torch, oldest first. Results that asked for no release stay whole."""
        if not any(row.release for row in self.rows):
            return [self]
        parts: dict[str, list[Row]] = {}
        for row in self.rows:
            environment = self.environment_of(row)
            parts.setdefault(str(environment.get("torch")), []).append(replace(row, environment=environment))
        ordered = (parts[version] for version in sorted(parts, key=in_release_order))
        return [Results(self.environment_of(rows[0])).with_rows(rows) for rows in ordered]

    def with_rows(self, rows: Iterable[Row]) -> "Results":
        """These results and more; a new row replaces one with the same key."""
        new = list(rows)

        def joined(old: tuple[AnyRow, ...], kind: type[AnyRow]) -> tuple[AnyRow, ...]:
            return tuple({row.key: row for row in (*old, *new) if isinstance(row, kind)}.values())

        return Results(
            self.environment,
            joined(self.cells, Cell),
            joined(self.timings, Timing),
            joined(self.measurements, Measurement),
        )

    def merged(self, newer: "Results") -> "Results":
        """Both sets of rows, each keeping the environment that it was measured in."""

        def carried(row: Row) -> Row:
            own = newer.environment_of(row)
            return replace(row, environment=None if own == self.environment else own)

        return self.with_rows(map(carried, newer.rows))

    def basis(self, row: Row) -> list[Cell]:
        """The cells that decide whether this row's backend is right for its scenario.

        Those of its use, if it has one. A probe that this size did not meet counts from the small size.
        """
        own = self._cells_by_pair.get(row.pair, [])
        needed = next((PROBES_OF_USE[cell.use] for cell in own if cell.use in PROBES_OF_USE), ())
        small = self._cells_by_pair.get(
            replace(row, params={**row.params, "size": _SIZE_FOR_VERDICTS}).pair, []
        )
        by_probe = {cell.probe: cell for cell in (*small, *own)}
        return [by_probe[probe] for probe in needed if probe in by_probe] or own

    def objection(self, row: Row) -> str | None:
        """Why this row's backend cannot be called right for its scenario; None if it can."""
        cells = self.basis(row)
        for cell in sorted(cells, key=lambda cell: not cell.verdict.is_silent_fault):
            if (
                cell.verdict.is_fault or cell.verdict is Verdict.NOT_COMPILED
            ) and ACCEPTED not in cell.evidence:
                return f"{cell.verdict} on {cell.probe}"
        has_values = any(cell.verdict is Verdict.OK or cell.verdict.is_silent_fault for cell in cells)
        return None if has_values else "not judged"

    def standings(self) -> list[Standing]:
        return [Standing(timing, self.objection(timing)) for timing in self.timings]

    def fastest_right(self) -> list[Timing]:
        """For each scenario and set of params, the fastest backend that is right.

        Eager keeps the title unless another's whole interval lies above 1.
        """

        def merit(timing: Timing) -> float:
            if timing.backend == BASELINE:
                return 1.0
            return timing.speedup if timing.speedup_interval[0] > 1 else min(timing.speedup, 1.0) - 1e-9

        rivals: dict[str, list[Timing]] = {}
        for standing in self.standings():
            if standing.objection is None:
                timing = standing.timing
                shared = {key: value for key, value in timing.params.items() if key != "options"}
                rivals.setdefault(json.dumps([timing.scenario, shared], sort_keys=True), []).append(timing)
        return [max(timings, key=merit) for timings in rivals.values()]

    @cached_property
    def _cells_by_pair(self) -> dict[tuple[str, ...], list[Cell]]:
        grouped: dict[tuple[str, ...], list[Cell]] = {}
        for cell in self.cells:
            grouped.setdefault(cell.pair, []).append(cell)
        return grouped
