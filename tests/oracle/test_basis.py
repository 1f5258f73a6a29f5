"""`ok` means that something was judged, and says what."""

import collections

import pytest
import torch
from torch import nn
from torch.nn import functional

from gradgauge.backends.dynamo import TorchCompile
from planting import judged, leaf, swapped_for, tampering, tap, unrepeatable


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_an_error_of_the_size_that_a_pass_reports_is_caught(dtype):
    def fn(x, w):
        return (x @ w).tanh()

    args = leaf(16, 8, dtype=dtype), leaf(8, 8, dtype=dtype, scale=0.3)
    evidence = judged(fn, args, lambda fn: fn).evidence
    assert evidence["judged"] == ["x", "w"]
    for argument in (0, 1):
        planted = tampering(lambda g: g * (1 + evidence["smallest_error"]), argument)
        assert judged(fn, args, planted).verdict == "wrong"


def test_a_gradient_that_is_always_zero_is_named_as_left_out():
    cell = judged(lambda x, idle: x.sin() + idle * 0, (leaf(4), leaf(4)), lambda fn: fn)
    assert (cell.evidence["judged"], list(cell.evidence["left_out"])) == (["x"], ["idle"])
    assert any(note.startswith("Left out: idle") for note in cell.notes)


@pytest.mark.parametrize("large", [1e3, 1e4, 1e5, 3e5])
def test_a_gross_error_does_not_pass_under_a_wide_allowance(large):
    def cancelling(x, large):
        return (x * large + x.sin()) - x * large

    cell = judged(cancelling, (leaf(8), torch.full((8,), large)), tampering(lambda g: g * 1.4))
    assert cell.verdict != "ok"


def test_no_backend_is_blamed_where_eager_differs_from_itself():
    cell = judged(unrepeatable, (leaf(8),), swapped_for(torch.clone))
    assert cell.verdict == "inconclusive" and "other values for the gradient for x" in cell.detail


def test_a_backend_is_not_held_to_unwritten_memory_that_repeats():
    def fn(x):
        fresh = torch.empty_like(x)
        if not torch.are_deterministic_algorithms_enabled():
            fresh.zero_()  # as new pages from the system are
        return x * (1 + fresh)

    cell = judged(fn, (leaf(8, dtype=torch.float64),), swapped_for(lambda x: 2 * x))
    assert cell.verdict == "inconclusive" and "from unwritten memory" in cell.detail
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_fresh_adapter_is_judged_at_moved_weights():
    down, up = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
    nn.init.zeros_(up.weight)

    def backend(model):
        return lambda x: model[1](tap(model[0](x), lambda g: g * 2))

    cell = judged(nn.Sequential(down, up), (torch.randn(6, 4),), backend)
    assert cell.verdict == "wrong" and "moved weights" in cell.detail


def one_mask(x):
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return functional.dropout(x, 0.1)


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        (lambda x: x * 1, "wrong"),
        (lambda x: functional.dropout(x, 0.2), "wrong"),
        (one_mask, "wrong"),
        (lambda x: x * (torch.rand(16) > 0.1) / 0.9, "wrong"),
        (lambda x: x * (torch.rand_like(x).flip(0) > 0.1) / 0.9, "ok"),
    ],
    ids=["removed", "another rate", "one mask", "one mask for all rows", "other draws"],
)
def test_dropout_must_keep_its_distribution(other, verdict):
    assert (
        judged(lambda x: functional.dropout(x, 0.1), (leaf(64, 16),), swapped_for(other)).verdict == verdict
    )


class TripledSin(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        y = func(*args, **(kwargs or {}))
        return tap(y, lambda g: g * 3) if func is torch.Tensor.sin else y


def tripling_sin(fn):
    def run(*args):
        with TripledSin():
            return fn(*args)

    return run


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return x * self.w.sin()


class KeepsLoss(Wave):
    def forward(self, x):
        self.loss = self.w.sin().sum()
        return x * self.w


def into_dict(batch):
    batch["forces"] = batch["x"].sin()
    return batch["x"] * 2


PLACES = {
    "a module in a list": lambda x: (lambda x, layers: layers[0](x), (x, [Wave()])),
    "a bound method": lambda x: (lambda x, method: method(x), (x, Wave().forward)),
    "a loss on self": lambda x: (KeepsLoss(), (x,)),
    "a dict": lambda x: (into_dict, ({"x": x},)),
    "an argument": lambda x: (lambda x, out: (out.copy_(x.sin()), x * 2)[1], (x, torch.zeros(3))),
    "a deque": lambda x: (lambda x: (x * 2, collections.deque([x.sin()])), (x,)),
}


@pytest.mark.parametrize("place", PLACES)
def test_results_and_modules_are_judged_wherever_they_are(place):
    assert judged(*PLACES[place](leaf(3)), tripling_sin).verdict == "wrong"
    assert judged(*PLACES[place](leaf(3)), lambda fn: fn).verdict == "ok"


def test_a_gradient_in_another_result_is_judged():
    def fn(x):
        hidden = x.sin()
        return hidden, hidden.exp()

    def backend(_):
        def run(x):
            hidden = tap(x.sin(), lambda g: g / 2)
            return hidden, tap(hidden, lambda g: g * 2).exp() + 0 * hidden

        return run

    assert judged(fn, (leaf(3),), backend).verdict == "wrong"


@pytest.mark.parametrize("in_place", [False, True])
def test_the_reference_is_eager_though_the_model_holds_a_compiled_block(in_place):
    class Squashing(Wave):
        def forward(self, x):
            return (x * self.w).tanh()

    model = nn.Sequential(Squashing(), nn.Linear(3, 2))
    if in_place:
        model[0].compile(backend="aot_eager")
    else:
        model[0] = torch.compile(model[0], backend="aot_eager")
    cell = judged(model, (torch.randn(3),), TorchCompile("planting.halving_a_last_tanh"))
    assert cell.verdict == "wrong" and "own compiled blocks" in cell.detail


def test_not_compiled_says_why():
    skipped = torch.compiler.disable(torch.sin)
    cell = judged(lambda x: skipped(x), (leaf(3),), "aot_eager")
    assert cell.verdict == "not_compiled" and "Dynamo" in cell.detail


def test_the_forces_of_a_frozen_potential_are_judged_though_its_energy_requires_grad():
    def potential(positions, scale=1.0):
        positions = positions.detach().requires_grad_()
        energy = positions.sin().sum()
        return energy, scale * torch.autograd.grad(energy, positions, retain_graph=True)[0]

    args = (torch.randn(5),)
    assert judged(potential, args, lambda fn: fn).verdict == "ok"
    assert judged(potential, args, swapped_for(lambda x: potential(x, 1.01))).verdict == "wrong"
