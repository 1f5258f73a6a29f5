"""A watched callable passes only once all of it was judged."""

import pytest
import torch
from torch import nn

import gradgauge
from planting import slipping, unrepeatable

pytestmark = pytest.mark.filterwarnings("ignore:gradgauge")


def watched(model, every=1000):
    return gradgauge.watch(torch.compile(model, backend="aot_eager"), every, output="out")


def cell():
    (only,) = gradgauge.load_results("out").cells
    return only


class Gated(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.inner, self.outer, self.unused = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(1, 1)
        self.between = slipping if is_faulty else torch.clone
        nn.init.zeros_(self.outer.weight)

    def forward(self, x):
        return self.outer(self.between(self.inner(x)).tanh())


def train(model, steps, accumulated):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, steps + 1):
        (model(torch.randn(16, 4)) - 1).square().mean().backward()
        if step % accumulated == 0:
            optimiser.step()
            optimiser.zero_grad()


@pytest.mark.parametrize("accumulated", [2, 20])
def test_a_fault_behind_a_layer_that_starts_at_zero_is_found(accumulated):
    train(watched(Gated(is_faulty=True)), accumulated + 3, accumulated)
    assert cell().verdict == "wrong" and "gradient for inner" in cell().detail


@pytest.mark.parametrize(("steps", "verdict"), [(4, "inconclusive"), (9, "ok")])
def test_a_pass_waits_for_the_tensors_behind_such_a_layer(steps, verdict):
    train(watched(Gated(is_faulty=False)), steps, accumulated=5)
    assert cell().verdict == verdict
    assert ("inner.weight" in cell().evidence["judged"]) == (verdict == "ok")
    assert ("gradient for inner.weight and 1 more" in cell().detail) == (verdict != "ok")


@pytest.mark.parametrize(("second", "verdict"), [(slipping, "wrong"), (torch.cos, "ok")])
def test_each_backward_through_a_call_is_judged(second, verdict):
    first, other = watched(lambda x: (x.sin(), second(x.exp())))(torch.randn(5, requires_grad=True))
    first.sum().backward(retain_graph=True)
    assert cell().verdict == "ok"
    other.sum().backward()
    assert cell().verdict == verdict


def test_a_backward_that_cannot_be_judged_is_no_pass_whatever_the_others_show():
    model = gradgauge.watch(
        gradgauge.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "eager"), output="out"
    )
    x = torch.randn(3, 4, requires_grad=True)
    model(x).sum().backward()
    assert cell().verdict == "ok"
    torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sum().backward()
    assert cell().verdict == "inconclusive" and "differentiated again" in cell().detail


def test_a_gradient_that_eager_does_not_repeat_is_neither_a_pass_nor_a_fault():
    step = watched(lambda x: torch.compiler.disable(unrepeatable)(x.sin()))
    step(torch.randn(5, requires_grad=True)).sum().backward()
    assert cell().verdict == "inconclusive" and "other values" in cell().detail


def test_a_gradient_that_holds_nan_is_no_pass():
    watched(lambda x: torch.where(x > 0, x.sqrt(), x))(
        torch.tensor([-1.0, 4.0], requires_grad=True)
    ).sum().backward()
    assert cell().verdict == "inconclusive" and "NaN" in cell().detail


@pytest.mark.parametrize(("shift", "verdict"), [(0, "ok"), (1, "wrong")])
def test_a_callable_without_gradients_has_its_outputs_judged(shift, verdict):
    net = nn.Linear(2, 2)
    validation_step = watched(lambda x: net(x).abs().sum() + shift * torch.compiler.is_dynamo_compiling())
    with torch.no_grad():
        validation_step(torch.randn(3, 2))
    assert cell().verdict == verdict and "output" in cell().detail
    assert cell().detail.endswith("Checked 1 of 1 calls without gradients.")


def test_a_backward_that_begins_after_the_first_steps_is_still_judged():
    model = watched(lambda x: slipping(x.sin()))
    for step in range(1, 13):
        y = model(torch.randn(3, requires_grad=True))
        if step > 9:
            y.sum().backward()
    assert cell().verdict == "wrong"
