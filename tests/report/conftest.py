from dataclasses import replace

import pytest

from gradgauge.report.files import write_report
from gradgauge.report.runs import Run
from gradgauge.results import Cell, Measurement, Results, TensorError, Timing, Verdict

_ODD_NAME = "<img src=x onerror=alert(1)> $\\frac{ a|b *c* &amp; @all \x07 模型"
_ODD_DETAIL = "=1+1 </div><script>console.error('ran')</script>\n[a](http://localhost/) ]]> \x00 \ud800"
_PARTITION = {
    "graphs": [
        {
            "name": "forward",
            "segments": [
                {"target": "engine", "ops": ["aten.mm.default"], "reason": None, "needs_grad": True}
            ],
        }
    ]
}


def _rows(scenario, backend, size, speedup, verdict=Verdict.OK, detail="5 calls agree with eager."):
    identity = {"scenario": scenario, "backend": backend, "params": {"size": size, "seed": 0}}
    seconds = {"small": 0.001, "large": 0.1}[size] / speedup
    labels = ["warm-up, as given"] * 3 + ["all frozen"] * 2 + ["under no_grad"] * 2
    yield Cell(
        **identity,
        probe="switch",
        verdict=verdict,
        detail=detail,
        evidence={"forward": 7},
        tensors=(TensorError("the gradient for x", 0.5 if verdict.is_silent_fault else 1e-8, 1e-6),),
        call_seconds=tuple((label, seconds * (1 + 50 * (n == 0))) for n, label in enumerate(labels)),
        command=f"gradgauge run scenario=iou backend={backend} probe=switch",
    )
    yield Timing(
        **identity,
        seconds=seconds,
        speedup=speedup,
        speedup_interval=(speedup * 0.98, speedup * 1.02),
        compile_seconds=2.0,
        calls_to_repay=4000 if speedup > 1 else None,
        peak_bytes=2**20,
        eager_peak_bytes=2**21,
    )


@pytest.fixture(scope="session")
def results():
    """The fastest backend is wrong, and one scenario has a name that every format could take for markup."""
    rows = [
        Measurement(
            scenario="iou", backend="eager", name="p", value=1, unit="", data={"partition": _PARTITION}
        )
    ]
    for size in ("small", "large"):
        rows += _rows("iou", "eager", size, 1.0)
        rows += _rows("iou", "inductor", size, 2.0)
        rows += _rows("iou", "jit_script", size, 9.0, Verdict.WRONG, "On call 2, the gradient for x is off.")
    rows += _rows(
        _ODD_NAME, "a_backend_with_a_name_far_too_long_" * 3, "small", 1.5, Verdict.ERROR, _ODD_DETAIL
    )
    rows += _rows(_ODD_NAME, "export", "small", 1.1, Verdict.NOT_COMPILED)
    return Results({"torch": "2.13.0", "device": "cpu"}).with_rows(rows)


@pytest.fixture(scope="session")
def runs(results):
    """The same cells on an older torch, where none was wrong."""
    cells = tuple(replace(c, verdict=Verdict.OK) if c.verdict.is_silent_fault else c for c in results.cells)
    older = replace(
        results, environment={"torch": "2.8.0", "device": "cpu", "commit": "abc1234"}, cells=cells
    )
    return [Run("old", older), Run("new", results)]


@pytest.fixture(scope="session")
def folder(runs, tmp_path_factory):
    return write_report(runs, tmp_path_factory.mktemp("report")).parent
