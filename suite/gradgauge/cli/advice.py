"""How `check` ends: which faults are not this model's, and what to use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gradgauge.probes import EAGER_PROBES
from gradgauge.report.labels import against_eager, grouped
from gradgauge.results import Cell, Results, Verdict
from gradgauge.results.rows import ACCEPTED, BASELINE, EAGER_IS_WRONG, KNOWN_FAULT, NAN
from gradgauge.runner import jobs
from gradgauge.runner.control import CONTROL, symptom
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import BackendSpec, Pairing
from gradgauge.runner.worker import Returned

_AS_GIVEN = "as given"
_CONDITIONS = {
    "second_order": "differentiate its gradients again",
    "vmap_grad": "take per-sample gradients",
    "forward_mode": "use forward mode",
    "switch": "freeze parameters or change the mode",
    "reshape": "change the sizes of its arguments",
    "layout": "pass tensors that are not contiguous",
    "state": "change its numbers, buffers or parts after warm-up",
    "autocast": "use autocast",
    "hooks": "add hooks",
    "aliasing": "write to its arguments or results",
    "reload": "save and load it",
}


def control_pairings(results: Results, pairings: Sequence[Pairing]) -> list[Pairing]:
    """Each faulty cell again, on the control model."""
    faulty = [cell for cell in results.cells if "faulty_call" in cell.evidence and cell.backend != BASELINE]
    case = replace(pairings[0].case, source=CONTROL, device=results.environment.get("device"))
    probes = [tuple(cell.probe for cell in faulty if cell.backend == each.backend.name) for each in pairings]
    return [
        Pairing(case, each.backend, own, timed=False)
        for each, own in zip(pairings, probes, strict=True)
        if own
    ]


def on_any_model(results: Results, control: Results) -> list[Cell]:
    """The cells whose fault the control model shows too, on the same call."""

    def place(cell: Cell) -> object:
        return cell.backend, cell.probe, symptom(cell.probe, cell.verdict, cell.evidence)

    general = {place(cell) for cell in control.cells if cell.verdict.is_fault}
    return [cell for cell in results.cells if cell.verdict.is_fault and place(cell) in general]


def _unless(results: Results) -> dict[str, str]:
    """For each backend that is right on the example as it was given, what it takes to meet its faults."""
    found, speeds = {}, {timing.backend: f" and {timing.speedup:.3g}x" for timing in results.timings}
    for name, cells in grouped(results.cells, lambda cell: cell.backend).items():
        faults = [cell for cell in cells if cell.verdict.is_fault and ACCEPTED not in cell.evidence]
        is_plainly_right = any(x.probe == "first_order" and x.verdict is Verdict.OK for x in cells)
        # A cell ends at its first fault, so the condition covers its whole probe, and the call is an example.
        conditions = [
            f"{_CONDITIONS[x.probe]} ({x.probe}: {x.verdict} on {x.evidence['faulty_call']})"
            for x in faults
            if x.probe in _CONDITIONS and x.evidence.get("faulty_call", _AS_GIVEN) != _AS_GIVEN
        ]
        if name != BASELINE and is_plainly_right and faults and len(conditions) == len(faults):
            found[name] = f"{name} is right{speeds.get(name, '')}, unless you {', or '.join(conditions)}."
    return found


def _past_eager(results: Results, refuting: Sequence[Cell]) -> Iterator[str]:
    yield f"Do not stay with eager, whose derivative is wrong. {refuting[0].evidence[EAGER_IS_WRONG]}"
    true = dict.fromkeys(cell.backend for cell in refuting if not results.objection(cell))
    yield f"Mend the model{''.join(f', or use {name}, which has the true one' for name in list(true)[:1])}."


def recommendation(results: Results, backends: Sequence[BackendSpec], isolation: Isolation) -> Iterator[str]:
    if nan := next((cell.evidence[NAN] for cell in results.cells if NAN in cell.evidence), None):
        yield f"Mend the model first. {nan}"
        return
    if refuting := [cell for cell in results.cells if EAGER_IS_WRONG in cell.evidence]:
        yield from _past_eager(results, refuting)
        return
    doubted = [
        c
        for c in results.cells
        if c.probe in EAGER_PROBES and c.verdict.is_fault and ACCEPTED not in c.evidence
    ]
    if own := next((cell for cell in doubted if cell.probe == "gradcheck"), None):
        yield f"Mend the model first, since its own gradient is wrong. {own.detail}"
        return
    for cell in doubted[:1]:
        call = cell.evidence.get("faulty_call", cell.probe)
        remedy = (
            "write that op with plain ones"
            if cell.evidence.get(KNOWN_FAULT) == cell.detail
            else "mend it first"
        )
        yield f"Eager, to which all backends are held, fails on {call}. If you rely on that, {remedy}."
    if all(cell.probe in EAGER_PROBES for cell in results.cells):
        return
    right = list(
        dict.fromkeys(c.backend for c in results.cells if c.backend != BASELINE and not results.objection(c))
    )
    best = next(iter(results.fastest_right()), None)
    conditional = [sentence for name, sentence in _unless(results).items() if name not in right]
    yield from conditional
    if not right and conditional:
        yield "Stay with eager if you do, since no other backend is right on every probe."
    elif not right:
        others = any(cell.backend != BASELINE for cell in results.cells)
        yield f"Stay with eager: no other backend {'is right on every probe' if others else 'was tried'}."
    elif best and (best.backend == BASELINE or against_eager(best)):
        apart = " apart from what you accepted" * any(ACCEPTED in cell.evidence for cell in results.cells)
        yield f"Stay with eager. Right{apart}, but no faster at this size: {', '.join(right)}."
    else:
        name = best.backend if best else right[0]
        speed = (
            f"the fastest backend that is right, at {best.speedup:.3g}x eager's speed" if best else "right"
        )
        rest = [cell for cell in results.cells if cell.backend == name and cell.verdict is not Verdict.OK]
        accepted = [cell.probe for cell in rest if ACCEPTED in cell.evidence]
        open_probes = [cell.probe for cell in rest if ACCEPTED not in cell.evidence]
        apart = f", apart from what you accepted on {', '.join(accepted)}" if accepted else ""
        yield (
            f"Use {name}: it is {speed}{apart}.{' Nothing was timed.' * (best is None)}"
            + (f" It could not be judged on {', '.join(open_probes)}." if open_probes else "")
        )
        backend = next(each for each in backends if each.name == name)
        if isinstance(reply := isolation.run(name, partial(jobs.usage, backend)), Returned):
            yield from reply.value
