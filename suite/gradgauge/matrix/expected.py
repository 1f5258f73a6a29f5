"""The verdicts on record for a torch version and device, and how a run departs from them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from gradgauge.catalog import BUILT_IN, read_yaml
from gradgauge.errors import UsageError
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import BASELINE
from gradgauge.util import names
from gradgauge.util.files import replace_file

# Verdicts are recorded at these params, for each variant, and say nothing of other params.
_RECORDED_PARAMS = {"size": "small", "dtype": "float32", "seed": 0}


def built_in_record(environment: Mapping[str, Any]) -> Path:
    release = re.match(r"\d+\.\d+", str(environment.get("torch")))
    device = str(environment.get("device")).partition(":")[0]
    return BUILT_IN / "verdicts" / f"torch-{release[0] if release else 'unknown'}-{device}.yaml"


def _is_recordable(cell: Cell) -> bool:
    others = {key: value for key, value in cell.params.items() if key not in ("variant", "device")}
    # `unavailable` describes the machine, and not torch.
    return cell.verdict is not Verdict.UNAVAILABLE and all(
        _RECORDED_PARAMS.get(k) == v for k, v in others.items()
    )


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
        unrecorded: How many cells have no record, and so fail only if eager does.
    """

    changes: list[str]
    unrecorded: int


def departures(results: Results, path: Path) -> Departures:
    record, changes, unrecorded = _read(path), [], 0
    for cell in results.cells:
        who = f"{cell.case_label}, {cell.backend}, {cell.probe}"
        recorded = record.get(cell.case_label, {}).get(cell.backend, {}).get(cell.probe)
        if recorded and _is_recordable(cell):
            if names.resolve(f"verdict in {path.name}:", str(recorded), map(str, Verdict)) != cell.verdict:
                changes.append(f"{who}: {cell.verdict}, where the record has {recorded}.")
        elif cell.verdict is not Verdict.UNAVAILABLE:
            unrecorded += 1
            if cell.backend == BASELINE and cell.verdict.is_fault:
                changes.append(f"{who}: eager itself fails. {cell.detail}")
    return Departures(changes, unrecorded)


def record(results: Results, path: Path) -> None:
    recorded = _read(path)
    for cell in filter(_is_recordable, results.cells):
        recorded.setdefault(cell.case_label, {}).setdefault(cell.backend, {})[cell.probe] = cell.verdict.value
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, yaml.safe_dump(recorded, default_flow_style=None, width=200).encode())
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Name another file with expected=PATH."
        ) from None
