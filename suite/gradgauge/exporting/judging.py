"""Holding an exported file to eager, in a new process and at sizes that were not traced."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradgauge.api import check
from gradgauge.case import Case
from gradgauge.case.prepared import prepare
from gradgauge.errors import UsageError
from gradgauge.exporting.graph import ExportedGraph, Written
from gradgauge.probes import reshape
from gradgauge.probes.context import ProbeContext
from gradgauge.results import Verdict


def judge(exported: ExportedGraph, written: Written, path: Path) -> bool:
    """Raise unless the file agrees with eager. False if eager took no other size that the file takes."""
    case = Case(exported.function, tuple(exported.example))
    (series,) = reshape.series(ProbeContext(prepare(case), warmup=0))
    invented = (call.inputs.args for call in series.calls if call.inputs)
    others = {_shapes(args): args for args in invented if exported.fits(args)}
    load = written.load

    def opened(_: Any) -> Callable[..., Any]:
        run = load(path)
        return lambda *tensors: tuple(run(*(tensor.contiguous() for tensor in tensors)))

    (cell,) = check(replace(case, more_inputs=list(others.values())), backends=opened, probes="reshape").cells
    # A function that takes no derivative leaves the judge only its results, which is all that there is here.
    has_only_results = (
        cell.verdict is Verdict.INCONCLUSIVE and cell.call_seconds and not cell.evidence.get("left_out")
    )
    if not (cell.verdict is Verdict.OK or has_only_results):
        raise UsageError(
            f"Nothing was exported, because the file's verdict is {cell.verdict}. {cell.detail} "
            "Export to another format, or look into the model with `gradgauge check`."
        )
    return bool(others.keys() - {_shapes(exported.example)})


def _shapes(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors)
