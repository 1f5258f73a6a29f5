"""Every step does the same when it is interpreted and when it is printed."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.capture import capture
from gradgauge.oracle.reference import Reference
from gradgauge.probes import PROBES, load_probe
from gradgauge.probes.context import ProbeContext
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.steps.observation import ValueKind

CASE = CaseSpec(FileSource(Path(__file__).parents[1] / "released" / "probed_case.py", "case", ""), warmup=1)


def all_series(probe):
    prepared = CASE.prepare()
    return prepared, list(load_probe(probe)(ProbeContext(prepared, CASE.warmup)))


@pytest.mark.parametrize("probe", PROBES)
def test_steps_survive_json(probe):
    for series in all_series(probe)[1]:
        for step in {step for call in series.calls for step in call.steps}:
            fields = json.loads(json.dumps(dataclasses.asdict(step)))
            assert (
                type(step)(**{key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()})
                == step
            )


# `reload` has the same steps as first_order.
@pytest.mark.parametrize("probe", sorted(set(PROBES) - {"reload"}))
def test_a_script_observes_what_the_interpreter_does(probe):
    spec = capture(CASE, BackendSpec.named("eager"), probe, False, ())
    prepared, wanted = all_series(probe)
    compared = 0
    # The script turns TorchScript's optimiser off for good.
    with script.write(spec).imported() as module, torch.jit.optimized_execution(False):
        for series, (compiler, calls) in zip(wanted, module.SERIES, strict=True):
            reference = Reference(prepared, series.transform)
            printed = module.play(calls, compiler)
            for number, (call, theirs) in enumerate(zip(series.calls, printed, strict=True)):
                answer = reference.ask(dataclasses.replace(call, seed=number))
                assert (answer.seen.error, theirs.get(module.ERROR)) == (None, None)
                ours = {
                    (item.kind.value, item.label): value
                    for item, value in answer.seen.values.items()
                    if item.kind is not ValueKind.STATE or ("state", item.label) in theirs
                }
                torch.testing.assert_close({key: theirs[key] for key in ours}, ours)
                for item, slope in answer.seen.slopes.items():
                    assert float(theirs["gradient", item.label]) == pytest.approx(slope.measured)
                compared += len(ours) + len(answer.seen.slopes)
                reference.advance(answer, answer.seen)
    assert compared
