"""`gradgauge.watch` around real training loops."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgauge
from gradgauge.errors import UsageError
from planting import needs_torchscript, slipping

pytestmark = pytest.mark.filterwarnings("error:gradgauge")


def aot(model):
    return torch.compile(model, backend="aot_eager")


def noisy_net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 4))


def plain(model, x):
    y = model(x)
    (y - torch.rand_like(y)).square().mean().backward()


def train(model, step=plain, steps=6):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        step(model, torch.randn(6, 4) + random.random())
        optimiser.step()
        optimiser.zero_grad()
    state = [*model.state_dict().values(), *(x for own in optimiser.state.values() for x in own.values())]
    return [x.tolist() for x in state], torch.rand(1).item(), random.random()


def watched(model, every=5):
    return gradgauge.watch(model, every, output="out")


def cells():
    return gradgauge.load_results("out").cells


def accumulating(model, x):
    for half in x.chunk(2):
        (model(half).square().mean() + sum(weight.square().sum() for weight in model.parameters())).backward()


def twice_before_a_backward(model, x):
    model(model(x)).square().mean().backward()


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(x).square().mean()
    loss.backward()


def checkpointed(reentrant):
    return lambda model, x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant).sum().backward()


class Block(nn.Sequential):
    def forward(self, x):
        return self[0](x).sin()


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[2], self[4](self[0](x)), use_reentrant=False)


def scripted_afresh(model):
    """Modules that are scripted from one class share an executor, and so its warm-up."""
    return torch.jit.load(io.BytesIO(torch.jit.script(model).save_to_buffer()))


def in_blocks(model):
    model[0] = Block(model[0])
    model[0].compile(backend="aot_eager")
    model[4] = aot(model[4])
    return model


@pytest.mark.parametrize(
    ("compile_", "step"),
    [
        (aot, accumulating),
        (aot, twice_before_a_backward),
        (aot, under_autocast),
        (aot, checkpointed(reentrant=False)),
        (aot, checkpointed(reentrant=True)),
        (in_blocks, plain),
        (lambda model: aot(Recomputed(*model)), plain),
        (lambda model: gradgauge.compile(model, "eager"), plain),
        pytest.param(scripted_afresh, plain, marks=needs_torchscript),
    ],
)
def test_training_goes_on_bit_for_bit_and_passes(compile_, step):
    def run(wrap):
        torch.manual_seed(0)
        random.seed(0)
        return train(wrap(compile_(noisy_net())), step)

    expected = run(lambda model: model)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(watched) == expected
    assert [cell.verdict for cell in cells()] == ["ok"] * (2 if compile_ is in_blocks else 1)
    assert all(5 in cell.evidence["steps"] and cell.evidence["judged"] for cell in cells())


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch 2.8's Inductor lacks the later way of drawing")
def test_eager_is_given_the_numbers_that_inductor_draws():
    def noisy(x):
        return nn.functional.dropout(x.t(), 0.1) * torch.randn_like(x.t())

    compiled, x = (
        watched(torch.compile(noisy)),
        torch.randn(256, 256, dtype=torch.bfloat16, requires_grad=True),
    )
    compiled(x).backward(torch.randn_like(x))
    assert [(cell.verdict, cell.notes) for cell in cells()] == [("ok", ())]


def test_draws_that_eager_cannot_be_given_are_no_pass_and_no_fault():
    def drawing_more(graph, inputs):
        return lambda *args: (torch.rand(1), graph(*args))[1]

    with pytest.warns(RuntimeWarning, match="cannot judge step 1 .* other random numbers"):
        train(watched(torch.compile(noisy_net(), backend=drawing_more)), steps=1)
    assert [cell.verdict for cell in cells()] == ["inconclusive"]


def test_a_scaler_that_overflows_delays_the_first_checks():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)
    model = watched(aot(nn.Sequential(nn.Linear(4, 4), nn.Tanh())), every=100)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        optimiser.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(6, 4)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    (cell,) = cells()
    assert cell.verdict == "ok" and min(cell.evidence["steps"]) > 3
    assert "Skipped: a gradient overflowed in float16." in cell.notes


class Slipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.slips = nn.Parameter(torch.randn(4)), False

    def forward(self, x):
        h = x[0] * self.gain
        return slipping(h) if self.slips else h.tanh()


def test_a_fault_that_a_recompile_brings_warns_once_with_its_step_and_tensor():
    net = Slipping()
    model = watched(aot(net), every=100)
    train(model, steps=9)
    net.slips = True
    with pytest.warns(RuntimeWarning, match="On step 10, the gradient for gain is off") as caught:
        train(model)
    (cell,) = cells()
    assert (len(caught), cell.verdict, cell.probe, cell.backend) == (1, "wrong", "watch", "aot_eager")


def test_a_float_that_changes_without_a_recompile_brings_a_check():
    def capped(x):
        return (x * gain).clamp(max=limits["cap"])

    gain, limits = torch.ones(4, requires_grad=True), {"cap": 2.0}
    model = watched(aot(capped), every=100)
    for step in range(1, 9):
        limits["cap"] = 2.0 if step < 7 else 0.5
        with torch.compiler.set_stance("default" if step < 7 else "eager_on_recompile"):
            plain(model, torch.randn(6, 4))
    (cell,) = cells()
    assert cell.evidence["steps"] == [1, 2] and cell.detail.startswith("2 calls agree with eager; 1 skipped")
    assert "Skipped: it ran in eager." in cell.notes


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        h = self.layer(x)
        self.penalty = h.square().mean()
        torch._dynamo.graph_break()
        return {"h": h, "y": h.tanh()}


def test_results_that_depend_on_each_other_or_stay_in_the_module_are_followed():
    def step(model, x):
        found = model(x)
        (found["h"].sin().sum() + found["y"].sum() + model.penalty).backward()

    train(watched(aot(Routed())), step)
    assert [(cell.verdict, cell.evidence["steps"]) for cell in cells()] == [("ok", [1, 2, 5])]


def test_a_whole_step_with_its_optimiser_is_judged():
    net = nn.Linear(4, 4)
    optimiser = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)

    def step(x):
        optimiser.zero_grad()
        net(x).square().mean().backward()
        optimiser.step()

    compiled = watched(aot(step))
    for _ in range(5):
        compiled(torch.randn(6, 4))
    assert [(cell.verdict, len(cell.evidence["judged"])) for cell in cells()] == [("ok", 2)]


def test_a_gradient_that_is_differentiated_again_is_no_pass():
    def step(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()

    with pytest.warns(RuntimeWarning, match="cannot judge step 1 .* differentiated again"):
        train(watched(gradgauge.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), "eager")), step)
    assert [cell.verdict for cell in cells()] == ["inconclusive"]


def test_a_model_that_cannot_be_copied_trains_on_and_is_named():
    net = nn.Linear(4, 4)
    net.__dict__["__deepcopy__"] = lambda memo: 1 / 0
    expected = copy.deepcopy(net.weight)
    with pytest.warns(RuntimeWarning, match="cannot judge step 1 of Linear.*ZeroDivision"):
        train(watched(aot(net)))
    assert [cell.verdict for cell in cells()] == ["inconclusive"] and not net.weight.equal(expected)


def test_a_fallback_to_eager_is_no_pass():
    with torch.compiler.set_stance("force_eager"):
        train(watched(aot(nn.Linear(4, 4))))
    assert [cell.verdict for cell in cells()] == ["not_compiled"]


def test_a_watched_model_is_freed():
    model = watched(aot(nn.Linear(4, 4)))
    train(model)
    alive = weakref.ref(model.weight)
    del model
    torch.compiler.reset()
    gc.collect()
    assert alive() is None


def test_wrong_calls_are_refused():
    with pytest.raises(UsageError, match="Compile it first"):
        gradgauge.watch(nn.Linear(4, 4))
    with pytest.raises(UsageError, match="at least 1"):
        gradgauge.watch(aot(nn.Linear(4, 4)), every=0)
