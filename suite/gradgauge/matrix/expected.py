"""The verdicts on record for a torch version and device, and how a run departs from them."""

import io
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from gradgauge.base.util import names
from gradgauge.base.util.files import replace_file
from gradgauge.errors import UsageError
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE, NAN, RELEASE
from gradgauge.runner.catalog import BUILT_IN, read_yaml
from gradgauge.runner.locks import turn_at

# A record names a case by its label, followed by each param that is not at its default.
_DEFAULT_PARAMS = {"size": "small", "dtype": "float32", "seed": 0}


def built_in_record(environment: Mapping[str, Any]) -> Path:
    release = re.match(r"\d+\.\d+", str(environment.get("torch")))
    device = str(environment.get("device")).partition(":")[0]
    return BUILT_IN / "verdicts" / f"torch-{release[0] if release else 'unknown'}-{device}.yaml"


def _name(cell: Cell) -> str:
    apart = "variant", "device", RELEASE
    params = sorted((key, value) for key, value in cell.params.items() if key not in apart)
    others = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, sort_keys=True)}"
        for key, value in params
        if _DEFAULT_PARAMS.get(key) != value
    )
    return " ".join((cell.case_label, *others))


def _recordable(results: Results) -> list[Cell]:
    """`unavailable` describes the machine, and not torch."""
    return [cell for cell in results.cells if cell.verdict is not Verdict.UNAVAILABLE]


def _read(path: Path) -> dict[str, dict[str, dict[str, str]]]:
    record = read_yaml(path) if path.exists() else {}
    for case, backends in record.items():
        if not (isinstance(backends, dict) and all(isinstance(probes, dict) for probes in backends.values())):
            raise UsageError(
                f"{path} is malformed at {case}. Write it as `scenario: {{backend: {{probe: ok}}}}`."
            )
    return record


@dataclass(frozen=True)
class Departures:
    """How a run compares with the record.

    Attributes:
        changes: A sentence for each cell that fails the run.
        unrecorded: How many cells have no record, and so fail only on a silent fault or one of eager's.
    """

    changes: list[str]
    unrecorded: int


def departures(results: Results, path: Path) -> Departures:
    record, changes, unrecorded = _read(path), [], []

    def recorded(name: str, cell: Cell) -> str | None:
        verdict = record.get(name, {}).get(cell.backend, {}).get(cell.probe)
        return verdict and names.resolve(f"verdict in {path.name}:", str(verdict), map(str, Verdict))

    for cell in _recordable(results):
        who = f"{_name(cell)}, {cell.backend}, {cell.probe}"
        if wanted := recorded(_name(cell), cell):
            changes += [f"{who}: {cell.verdict}, where the record has {wanted}."] * (wanted != cell.verdict)
            continue
        unrecorded.append(cell)
        if cell.backend == BASELINE and cell.verdict.is_fault:
            changes.append(f"{who}: eager itself fails. {cell.detail}")
        elif cell.verdict.is_silent_fault and recorded(cell.case_label, cell) != cell.verdict:
            changes.append(f"{who}: {cell.verdict}, which no record expects. {cell.detail}")
    changes += dict.fromkeys(f"{_name(c)}: {c.evidence[NAN]}" for c in unrecorded if NAN in c.evidence)
    if unrecorded and not (changes or any(cell.verdict.is_judged for cell in results.cells)):
        changes.append(f"No cell was judged. {unrecorded[0].detail}")
    return Departures(changes, len(unrecorded))


def record(results: Results, path: Path) -> None:
    """The file's comments and order stay."""
    yaml, stream = YAML(), io.BytesIO()
    yaml.width = 200
    with turn_at(path):
        has_entries, content = bool(_read(path)), path.read_bytes() if path.exists() else b""
        recorded = yaml.load(content) if has_entries else CommentedMap()
        for cell in _recordable(results):
            probes = _entry(_entry(recorded, _name(cell), CommentedMap()), cell.backend, CommentedMap())
            if not probes:
                probes.fa.set_flow_style()
            _entry(probes, cell.probe, None)
            probes[cell.probe] = cell.verdict.value
        yaml.dump(recorded, stream)
        # The parser drops the comments of a file that has nothing else.
        comments = [] if has_entries else re.findall(rb"#.*", content)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, b"\n".join([*comments, stream.getvalue()]))
        except OSError as error:
            raise UsageError(
                f"Cannot write {path}: {error.strerror}. Name another file with expected=PATH."
            ) from None


def _entry(mapping: CommentedMap, key: str, default: Any) -> Any:
    """Like `setdefault`, in alphabetical order."""
    if key not in mapping:
        mapping.insert(sum(str(other) < key for other in mapping), key, default)
    return mapping[key]
