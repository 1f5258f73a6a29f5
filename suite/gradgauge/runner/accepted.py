"""A file of known faults, each with a reason, that do not fail a check."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.reader import Reader

from gradgauge.base.util import names
from gradgauge.base.util.files import replace_file
from gradgauge.errors import UsageError
from gradgauge.probes import PROBES
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import ACCEPTED
from gradgauge.runner.catalog.sources import FileSource, resolve_source
from gradgauge.runner.locks import turn_at
from gradgauge.runner.outcome import CellFault
from gradgauge.runner.specs import Pairing
from gradgauge.runner.yaml_list import edited

_FORM = (
    "Give a list, each entry with backend, probe and reason, "
    "and if you like, case, verdict, call, tensors and later_calls."
)


@dataclass(frozen=True, kw_only=True)
class AcceptedFault:
    """Each key that is given narrows what it stands for."""

    __pydantic_config__ = ConfigDict(
        extra="forbid", str_strip_whitespace=True, str_min_length=1, coerce_numbers_to_str=True
    )

    case: str | None = None
    backend: str
    probe: str
    verdict: str | None = None
    call: str | None = None
    tensors: list[str] | None = None
    later_calls: list[str] | None = None
    reason: str

    def excuses(self, faults: Sequence[CellFault]) -> list[CellFault]:
        alike = [fault for fault in faults if self.verdict in (None, fault.verdict.value)]
        if self.tensors is not None:
            alike = [fault for fault in alike if set(fault.tensors) <= set(self.tensors)]
        if self.call is None:
            return alike
        if self.later_calls is not None:
            return [fault for fault in alike if fault.call in (self.call, *self.later_calls)]
        # The calls that repeat it are not listed, so they are known by showing no other tensor.
        first = next((number for number, fault in enumerate(alike) if fault.call == self.call), len(alike))
        known = {name for fault in alike if fault.call == self.call for name in fault.tensors}
        return [fault for fault in alike[first:] if set(fault.tensors) <= known]


class AcceptedFaults:
    """`case` is as the user typed it. Without it, a case is known by its name alone."""

    def __init__(
        self, path: str | os.PathLike[str], *, missing_ok: bool = False, case: str | None = None
    ) -> None:
        self.path, self._missing_ok = Path(path).expanduser(), missing_ok
        self._case = case and self._spelled(case, Path())
        self._read()

    def _read(self) -> None:
        try:
            self._content = self.path.read_bytes() if self.path.exists() or not self._missing_ok else b""
            document = YAML(typ="safe", pure=True).load(self._content) or []
        except OSError as error:
            remedy = "Correct the path, or create the file with --record."
            raise UsageError(f"Cannot read {self.path}: {error.strerror}. {remedy}") from None
        except YAMLError as error:
            reason = " ".join(str(error).split())
            raise UsageError(
                f"Cannot read {self.path}: {reason}. Save it as YAML, indented with spaces."
            ) from None
        if not isinstance(document, list):
            raise UsageError(f"{self.path} holds no list of faults. {_FORM}")
        self.faults = [self._entry(number, entry) for number, entry in enumerate(document, start=1)]

    def _entry(self, number: int, entry: Any) -> AcceptedFault:
        try:
            fault = TypeAdapter(AcceptedFault).validate_python(entry)
            verdict = fault.verdict and names.resolve("verdict", fault.verdict, [v.value for v in Verdict])
            return replace(fault, probe=names.resolve("probe", fault.probe, PROBES), verdict=verdict)
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"{''.join(f'{key}: ' for key in first['loc'])}{first['msg']}. {_FORM}"
        except UsageError as error:
            reason = str(error)
        raise UsageError(f"In {self.path}, entry {number}: {reason}")

    def _spelled(self, case: str, start: Path) -> str:
        """A case file by its path from this file's folder, since many have one name. Others as they are."""
        file, colon, function = case.replace("\\", "/").partition(":")
        for path in (start / Path(file + suffix).expanduser() for suffix in ("", ".py")):
            if path.is_file() and isinstance(
                source := resolve_source(f"{path}{colon}{function}"), FileSource
            ):
                relative = Path(os.path.relpath(source.path, self.path.resolve().parent))
                return (relative.parent / source.name).as_posix()
        return case

    def _is_about(self, entry: AcceptedFault, cell: Cell) -> bool:
        if entry.probe != cell.probe or not names.find(entry.backend, [cell.backend]):
            return False
        own = self._case or cell.scenario
        return entry.case in (None, own) or self._spelled(entry.case or "", self.path.resolve().parent) == own

    def looking_past(self, pairing: Pairing) -> Pairing:
        """Its cells are judged past a fault wherever that may be an accepted one."""
        entries = [entry for entry in self.faults if names.find(entry.backend, [pairing.backend.name])]
        narrow = (entry.probe for entry in entries if entry.verdict or entry.call or entry.tensors)
        return replace(pairing, past_faults=tuple(narrow))

    def unexcused(self, cell: Cell) -> list[CellFault]:
        """The gravest first."""
        faults, entries = CellFault.all_of(cell), [x for x in self.faults if self._is_about(x, cell)]
        excused = [fault for entry in entries for fault in entry.excuses(faults)]
        known = {name for entry in entries for name in entry.tensors or ()}

        def pointed(fault: CellFault) -> CellFault:
            """Its sentence may be about a tensor that is accepted."""
            new = [name for name in fault.tensors if name not in known]
            is_mixed = 0 < len(new) < len(fault.tensors)
            return replace(fault, sentence=f"{fault.sentence} New: {', '.join(new)}.") if is_mixed else fault

        left = [pointed(fault) for fault in faults if fault not in excused]
        return sorted(left, key=lambda fault: not fault.verdict.is_silent_fault)

    def marked(self, results: Results) -> Results:
        """Each cell whose faults are all accepted gets the reasons as evidence."""

        def mark(cell: Cell) -> Cell:
            faults = CellFault.all_of(cell)
            reasons = [
                each.reason for each in self.faults if self._is_about(each, cell) and each.excuses(faults)
            ]
            if not reasons or self.unexcused(cell):
                return cell
            return replace(cell, evidence={**cell.evidence, ACCEPTED: " ".join(dict.fromkeys(reasons))})

        return replace(results, cells=tuple(map(mark, results.cells)))

    def _gone(self, cells: Sequence[Cell]) -> list[AcceptedFault]:
        def shows_it_gone(cell: Cell, entry: AcceptedFault) -> bool:
            faults = CellFault.all_of(cell)
            is_whole = "judged_past_faults" in cell.evidence and all(
                x.verdict.is_silent_fault for x in faults
            )
            still_wrong = {name for fault in faults for name in fault.tensors}
            is_left = entry.excuses(faults) or still_wrong.intersection(entry.tensors or ())
            return cell.verdict is Verdict.OK or (is_whole and not is_left)

        return [
            entry
            for entry in self.faults
            if any(self._is_about(entry, cell) and shows_it_gone(cell, entry) for cell in cells)
        ]

    def gone(self, cells: Sequence[Cell]) -> list[str]:
        return [
            f"{entry.backend}, {entry.probe}: its accepted fault is gone. Remove it from {self.path}"
            f"{'' if entry.case else ', unless another case needs it'}."
            for entry in self._gone(cells)
        ]

    def record(self, cells: Sequence[Cell], failing: Sequence[Cell]) -> None:
        """Drop this case's entries that are gone, and add the new, with their sentences as first reasons."""
        with turn_at(self.path):
            self._read()  # another check may have recorded since
            gone = [entry for entry in self._gone(cells) if entry.case]
            new = [entry for cell in failing for entry in self._entries_for(cell)]
            if gone or new or not self.path.exists():
                self._write([number for number, entry in enumerate(self.faults) if entry in gone], new)
                self._read()

    def _entries_for(self, cell: Cell) -> list[AcceptedFault]:
        """One for each fault, with the later calls that show nothing more."""
        entries: list[AcceptedFault] = []
        for fault in self.unexcused(cell):
            same = next((x for x in entries if replace(x, call=None).excuses([fault])), None)
            if same is None:
                entry = AcceptedFault(
                    case=self._case or cell.scenario,
                    backend=cell.backend,
                    probe=cell.probe,
                    verdict=fault.verdict.value,
                    call=fault.call,
                    tensors=list(fault.tensors) or None,
                    later_calls=[] if cell.evidence.get("judged_past_faults") else None,
                    reason=fault.sentence or fault.verdict.value,
                )
                entries.append(entry)
            elif (
                same.later_calls is not None
                and fault.call
                and fault.call not in (same.call, *same.later_calls)
            ):
                same.later_calls.append(fault.call)
        return entries

    def _write(self, removed: list[int], added: list[AcceptedFault]) -> None:
        encoding = str(Reader(self._content).encoding)
        text = self._content.decode(encoding)
        mark, ending = "\ufeff" * text.startswith("\ufeff"), "\r\n" if "\r\n" in text else "\n"
        entries = [{key: value for key, value in asdict(x).items() if value is not None} for x in added]
        text = edited(text.removeprefix(mark).replace(ending, "\n"), removed, entries)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self.path, (mark + text.replace("\n", ending)).encode(encoding), durable=True)
        except OSError as error:
            raise UsageError(f"Cannot write {self.path}: {error.strerror}. Choose another file.") from None
