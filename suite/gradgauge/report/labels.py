"""How rows are named and ordered in every form of report."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from gradgauge.probes import PROBES
from gradgauge.results import Cell, Results, Row, Timing, Verdict
from gradgauge.results.rows import BASELINE

Thing = TypeVar("Thing")
Key = TypeVar("Key", bound=Hashable)

# Controls and non-characters are illegal in XML, and a lone surrogate cannot be encoded at all.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
ENGINE_NAMES = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime"}
_NAMED_APART = ("variant", "options")


def writable(text: object) -> str:
    return _UNWRITABLE.sub("\ufffd", str(text))


def one_line(text: object) -> str:
    return writable(" ".join(str(text).split()))


def grouped(things: Iterable[Thing], key: Callable[[Thing], Key]) -> dict[Key, list[Thing]]:
    groups: dict[Key, list[Thing]] = {}
    for thing in things:
        groups.setdefault(key(thing), []).append(thing)
    return groups


def probes_of(cells: Iterable[Cell]) -> list[str]:
    present = {cell.probe for cell in cells}
    return [probe for probe in (*PROBES, *sorted(present - set(PROBES))) if probe in present]


def kind(verdict: Verdict) -> str:
    if verdict.is_fault:
        return "silent" if verdict.is_silent_fault else "loud"
    return "pass" if verdict is Verdict.OK else "unjudged"


def marked(verdict: Verdict) -> str:
    """The verdict behind a sign for its kind, so that no meaning rests on colour."""
    sign = {"pass": "✓", "silent": "✗", "loud": "!", "unjudged": "·"}[kind(verdict)]
    return f"{sign} {verdict.value.replace('_', ' ')}"


def is_ours(backend: str) -> bool:
    return backend.startswith(("joint_", "hybrid_"))


def machine(environment: Mapping[str, Any]) -> str:
    where = environment.get("gpu") or environment.get("device", "an unknown device")
    return f"torch {environment.get('torch', '?')} on {where}"


class Labels:
    """Names a row by its scenario, and by the params that are not the same in all rows."""

    def __init__(self, *results: Results) -> None:
        values: dict[str, set[str]] = {}
        for each in results:
            for row in (*each.cells, *each.timings, *each.measurements):
                for key, value in row.params.items():
                    values.setdefault(key, set()).add(repr(value))
        self._varying = [key for key, seen in values.items() if len(seen) > 1 and key not in _NAMED_APART]
        # A param that some rows of a scenario lack tells them apart as well.
        rows = (row for each in results for row in (*each.cells, *each.timings))
        for alike in grouped(rows, lambda row: row.case_label).values():
            keys = [set(row.params) for row in alike]
            self._varying += sorted(
                set.union(*keys) - set.intersection(*keys) - {*self._varying, *_NAMED_APART}
            )

    def case(self, row: Row, without: str | None = None) -> str:
        shown = (key for key in self._varying if key in row.params and key != without)
        return " ".join([row.case_label, *(f"{key}={row.params[key]}" for key in shown)])

    def backend(self, row: Row) -> str:
        options = row.params.get("options")
        pairs = options.items() if isinstance(options, Mapping) else ()
        return " ".join([row.backend, *(f"{key}={value}" for key, value in pairs)])

    def both(self, row: Row) -> str:
        return f"{self.case(row)}, {self.backend(row)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def times(timing: Timing) -> str:
    """The speed-up in few characters."""
    form = ".1g" if timing.speedup < 0.1 else ".2f" if timing.speedup < 10 else ".3g"
    return f"{timing.speedup:{form}}x"


def speedup(timing: Timing) -> str:
    low, high = timing.speedup_interval
    return f"{timing.speedup:.3g}x ({low:.3g} to {high:.3g})"


def against_eager(timing: Timing) -> str:
    """A warning for the best of backends that were timed without eager among them."""
    return ", slower than eager" if timing.backend != BASELINE and timing.speedup_interval[1] < 1 else ""
