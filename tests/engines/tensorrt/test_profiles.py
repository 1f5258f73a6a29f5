"""One engine for a range of sizes. The real builder builds it, and its network runs on the CPU."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.engines.segmented import BuildError
from gradgauge.engines.tensorrt import TensorRTEngine
from gradgauge.errors import UsageError
from gradgauge.scenarios import forces
from gradgauge.scenarios.potential import molecule
from planting import leaf
from tensorrt_on_cpu import tensorrt_on_cpu

pytestmark = pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs torch-tensorrt-rtx")


@pytest.fixture
def plans():
    with tensorrt_on_cpu() as built:
        yield built


def assert_like_eager(compiled, fn, args, leaves):
    def step(fn):
        outputs = fn(*args)
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        return outputs, torch.autograd.grad(first.square().sum(), leaves)

    torch.testing.assert_close(step(compiled), step(fn), rtol=1e-3, atol=1e-3)


def test_forces_builds_once_for_2_to_64_atoms(plans):
    model = forces.case(atoms=4, width=8, layers=1).fn
    compiled = gradgauge.compile(model, engine="tensorrt")
    for atoms in range(64, 1, -1):
        assert_like_eager(compiled, model, molecule(atoms), list(model.parameters()))
    stats = compiled.stats
    assert (len(plans), stats.traces, stats.backward_runs, stats.in_torch) == (2, 1, 63, {})
    forward, backward = (plan.profile.values() for plan in plans)
    assert ((2, 3), (64, 3), (128, 3)) in forward
    assert ((2, 8), (64, 8), (128, 8)) in backward


def test_a_size_outside_the_range_widens_it(plans):
    compiled = gradgauge.compile(torch.sin, engine="tensorrt", dynamic=True)
    for size in (8, 16, 2, 17, 34, 5):
        torch.testing.assert_close(compiled(x := torch.rand(size)), x.sin())
    assert [list(plan.profile.values()) for plan in plans] == [[((2,), (8,), (16,))], [((2,), (17,), (34,))]]


def test_largest_size_makes_the_first_build_wide_enough(plans):
    compiled = gradgauge.compile(torch.sin, engine="tensorrt", dynamic=True, largest_size=500)
    for size in (8, 500):
        torch.testing.assert_close(compiled(x := torch.rand(size)), x.sin())
    assert len(plans) == 1
    with pytest.raises(UsageError, match="largest_size cannot be 'many'"):
        TensorRTEngine(largest_size="many")


TWO_LAYERS = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 1)).requires_grad_(False)
FUNCTIONS = {
    "a mean, whose backward has the size in no input": lambda x: x.mean(),
    "slices from both ends": lambda x: (x[1:] * x[:-1]).sum(0) + x[-2:].sum(0) + x[:2].sum(0),
    "a size that must be even": lambda x: x.reshape(x.shape[0] // 2, 8).tanh(),
    "a product of sizes": lambda x: (x @ x.T).softmax(-1).flatten(),
    "a size as a number": lambda x: x * x.shape[0] + torch.arange(x.shape[0]).unsqueeze(1),
    "layers": TWO_LAYERS,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_engine_is_right_throughout_its_range(plans, name):
    compiled = gradgauge.compile(FUNCTIONS[name], engine="tensorrt")
    for size in (10, 20, 6, 14):
        x = leaf(size, 4)
        assert_like_eager(compiled, FUNCTIONS[name], [x], [x])
    assert (len(plans), compiled.stats.in_torch) == (2, {})


def test_sizes_are_fixed_where_a_converter_needs_that(plans):
    compiled = gradgauge.compile(lambda x: x.roll(x.shape[0] // 2, 0), engine="tensorrt", dynamic=True)
    for size in (6, 8):
        torch.testing.assert_close(compiled(x := torch.rand(size)), x.roll(size // 2, 0))
    assert ([plan.ranges for plan in plans], compiled.stats.in_torch) == ([None, None], {})


def test_a_profile_that_departs_from_the_graph_is_refused(plans, monkeypatch):
    segments, convert = [], TensorRTEngine.convert
    monkeypatch.setattr(TensorRTEngine, "convert", lambda *args: segments.append(args[1]) or convert(*args))
    gradgauge.compile(torch.sin, engine="tensorrt", dynamic=True)(torch.rand(8))
    (plan,), (segment,) = plans, segments
    narrower = replace(plan, profile=dict.fromkeys(plan.profile, ((2,), (8,), (12,))))
    with pytest.raises(BuildError, match="the engine's profile has"):
        narrower.check_against(segment)
    with pytest.raises(ValueError, match="from 2 to 16, and got 17"):
        TensorRTEngine().open(plan)([torch.rand(17)], dict.fromkeys(plan.ranges.usual, 17))
