import pytest
import torch

import gradgauge
from gradgauge.cli import main
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import ScenarioSource
from gradgauge.scenarios import custom_backward, forces, per_sample, per_sample_keyed
from planting import judged, needs_torchscript

SCENARIOS = [
    scenario for scenario in map(Catalog().scenario, Catalog().files("scenario")) if scenario.by_default
]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_each_scenario_gives_eager_a_gradient_and_has_a_large_size(scenario):
    assert judged(ScenarioSource.of(scenario).load(), ()).verdict == "ok"
    assert callable(ScenarioSource.of(scenario, "large").load().fn)


def test_forces_are_the_slope_of_the_energy():
    case = forces.case(atoms=8, width=8, layers=2)
    model, (positions, *rest) = case.fn.double(), case.args
    positions, step = positions.double(), 1e-6 * torch.randn(8, 3, dtype=torch.float64)
    rise = model(positions + step, *rest)[0] - model(positions - step, *rest)[0]
    torch.testing.assert_close(
        rise.detach(), -2 * (model(positions, *rest)[1] * step).sum(), rtol=1e-5, atol=0
    )


def test_per_sample_gradients_equal_a_python_loops():
    case = per_sample.case(samples=3, length=4, width=8)
    torch.testing.assert_close(case.fn(*case.args), case.fn.by_loop(*case.args))


@pytest.mark.parametrize("grad_outside", [False, True])
def test_the_keyed_gradient_equals_autograds_and_takes_one_forward(grad_outside):
    case = per_sample_keyed.case(samples=3, atoms=4, width=8, key="positions", grad_outside=grad_outside)
    (batch,), forwards = case.args, []
    case.fn.net.register_forward_hook(lambda *_: forwards.append(1))
    result = case.fn(batch)
    assert (set(result), len(forwards)) == ({"energy", "forces"}, 1)
    batch["positions"].requires_grad_()
    torch.testing.assert_close(
        result["forces"], -torch.autograd.grad(case.fn.energy(batch), batch["positions"])[0]
    )


def test_the_flow_is_autoregressive():
    net = custom_backward.Flow(features=4, width=16, depth=2, written_as="function").net
    jacobian = torch.autograd.functional.jacobian(net, torch.randn(4))
    assert not jacobian[:4].triu().any()
    assert jacobian[:4].tril(-1).any()


@needs_torchscript
def test_only_the_registered_ops_survive_saving_and_all_three_save_memory(tmp_path):
    overrides = ["scenario=custom_backward", "device=cpu", "timing_seconds=0.01", f"output={tmp_path}"]
    assert main(["run", *overrides, "backend=eager", "probe=first_order"]) == 0
    assert main(["run", *overrides, "backend=jit_script", "probe=reload", "timing=false"]) == 0
    results = gradgauge.load_results(tmp_path)
    reloaded = {cell.params["variant"]: cell.verdict for cell in results.cells if cell.probe == "reload"}
    assert reloaded == {"function": "error", "library_op": "ok", "cpp_op": "ok"}
    assert [row.value > 0 for row in results.measurements] == [True] * 3
