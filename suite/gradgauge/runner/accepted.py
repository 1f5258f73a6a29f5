"""A file of known faults, each with a reason, that do not fail a check."""

import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.reader import Reader

from gradgauge.errors import UsageError
from gradgauge.probes import PROBES
from gradgauge.results import Cell, Verdict
from gradgauge.util import names
from gradgauge.util.files import replace_file

_FORM = "Give a list, each entry with backend, probe and reason, and if you like, verdict and call."


@dataclass(frozen=True)
class AcceptedFault:
    """Without `verdict` or `call`, it stands for any fault in that cell."""

    __pydantic_config__ = ConfigDict(
        extra="forbid", str_strip_whitespace=True, str_min_length=1, coerce_numbers_to_str=True
    )

    backend: str
    probe: str
    reason: str
    verdict: str | None = None
    call: str | None = None

    def is_about(self, cell: Cell) -> bool:
        return self.probe == cell.probe and bool(names.find(self.backend, [cell.backend]))

    def covers(self, cell: Cell) -> bool:
        same_call = self.call in (None, cell.evidence.get("faulty_call"))
        is_same = self.is_about(cell) and self.verdict in (None, cell.verdict.value) and same_call
        return is_same and cell.verdict is not Verdict.OK


class AcceptedFaults:
    """It is read and written in a way that keeps the user's comments."""

    def __init__(self, path: str | os.PathLike[str], *, missing_ok: bool = False) -> None:
        self.path = Path(path).expanduser()
        try:
            content = self.path.read_bytes() if self.path.exists() or not missing_ok else b""
            document = YAML().load(content)
        except OSError as error:
            remedy = "Correct the path, or create the file with --record."
            raise UsageError(f"Cannot read {self.path}: {error.strerror}. {remedy}") from None
        except YAMLError as error:
            reason = " ".join(str(error).split())
            raise UsageError(
                f"Cannot read {self.path}: {reason}. Save it as YAML, indented with spaces."
            ) from None
        self._document: Any = CommentedSeq() if document is None else document
        # The parser drops the comments of a file that has nothing else.
        only_comments = document is None and content.strip()
        self._preamble = (
            content.decode(str(Reader(content).encoding)).encode() + b"\n" if only_comments else b""
        )
        if not isinstance(self._document, list):
            raise UsageError(f"{self.path} holds no list of faults. {_FORM}")
        self.faults = [self._entry(number, entry) for number, entry in enumerate(self._document, start=1)]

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

    def covering(self, cell: Cell) -> AcceptedFault | None:
        return next((fault for fault in self.faults if fault.covers(cell)), None)

    def _gone(self, cells: Sequence[Cell]) -> list[AcceptedFault]:
        passed = [cell for cell in cells if cell.verdict is Verdict.OK]
        return [fault for fault in self.faults if any(map(fault.is_about, passed))]

    def gone(self, cells: Sequence[Cell]) -> list[str]:
        return [
            f"{fault.backend}, {fault.probe} is ok: its accepted fault is gone. Remove it from {self.path}."
            for fault in self._gone(cells)
        ]

    def record(self, cells: Sequence[Cell], failing: Sequence[Cell]) -> None:
        """Drop what is gone, and add what is new, with the cell's sentence as a first reason."""
        gone, new = self._gone(cells), [cell for cell in failing if not self.covering(cell)]
        for index in reversed([n for n, fault in enumerate(self.faults) if fault in gone]):
            del self._document[index], self.faults[index]
        for cell in new:
            call = {"call": cell.evidence["faulty_call"]} if "faulty_call" in cell.evidence else {}
            entry = {"backend": cell.backend, "probe": cell.probe, "verdict": cell.verdict.value, **call}
            self._document.append({**entry, "reason": cell.detail or cell.verdict.value})
            self.faults.append(AcceptedFault(**self._document[-1]))
        if gone or new or not self.path.exists():
            stream = io.BytesIO()
            YAML().dump(self._document, stream)
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                replace_file(self.path, self._preamble + stream.getvalue())
            except OSError as error:
                raise UsageError(
                    f"Cannot write {self.path}: {error.strerror}. Choose another file."
                ) from None
