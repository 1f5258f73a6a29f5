import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import random
import threading
import time
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.jit._script import script as jit_script  # torch 2.16 has it only here

from gradgauge.errors import UsageError
from gradgauge.joint import compile

GAIN = 1.0
OWN = torch.Generator()
OFFSET = contextvars.ContextVar("offset", default=0)
LOCAL = threading.local()
SETTINGS = types.SimpleNamespace(powers=[1], table=np.ones(2))


def gain():
    return GAIN * float(os.environ.get("GRADGAUGE_TEST_GAIN", 1))


class Model(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.act = functools.partial(torch.mul, torch.ones(2))
        self.options = {"scale": 1.0}

    def forward(self, x):
        h = self.act(self.layer(x.to(self.layer.weight.dtype))) * self.options["scale"] * gain() + self.shift
        h = h ** SETTINGS.powers[-1] * torch.from_numpy(SETTINGS.table).float()
        h = h + OFFSET.get() + getattr(LOCAL, "offset", 0) + getattr(self.layer.bias, "offset", 0)
        return h if self.training else -h


CHANGES = {
    "mode": lambda m, patch: m.eval(),
    "dtype": lambda m, patch: m.double(),
    "frozen": lambda m, patch: m.requires_grad_(False),
    "dict": lambda m, patch: m.options.update(scale=2.0),
    "submodule": lambda m, patch: setattr(m, "layer", nn.Linear(2, 2)),
    "parameter": lambda m, patch: setattr(m.layer, "bias", nn.Parameter(torch.ones(2))),
    "data": lambda m, patch: setattr(m.layer.bias, "data", torch.ones(2)),
    "partial": lambda m, patch: setattr(m, "act", functools.partial(torch.mul, torch.randn(2))),
    "hook": lambda m, patch: m.layer.register_forward_hook(lambda module, args, y: y + 1),
    "shadowed": lambda m, patch: setattr(m, "shift", 1.0),
    "class": lambda m, patch: patch.setattr(Model, "shift", 1.0),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "function": lambda m, patch: patch.setitem(globals(), "gain", lambda: 5.0),
    "environment": lambda m, patch: patch.setenv("GRADGAUGE_TEST_GAIN", "2"),
    "context": lambda m, patch: OFFSET.set(OFFSET.get() + 1),
    "thread": lambda m, patch: patch.setattr(LOCAL, "offset", 1, raising=False),
    "tensor_attribute": lambda m, patch: setattr(m.layer.bias, "offset", 1),
    "list": lambda m, patch: SETTINGS.powers.append(2),
    "array": lambda m, patch: SETTINGS.table.fill(3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_state_is_never_missed(change, monkeypatch):
    monkeypatch.setitem(globals(), "SETTINGS", types.SimpleNamespace(powers=[1], table=np.ones(2)))
    model, x = Model(), torch.randn(3, 2)
    compiled = compile(model, "eager")
    before = compiled(x)
    CHANGES[change](model, monkeypatch)
    after, expected = compiled(x), model(x)
    torch.testing.assert_close(after, expected)
    assert after.requires_grad == expected.requires_grad
    assert (
        not (torch.equal(before, after) and before.requires_grad == after.requires_grad) or change == "dtype"
    )


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda patch: patch.setattr(nn.functional, "linear", lambda x, *_: x), "functional.linear"),
        (lambda patch: patch.setattr(nn.Linear, "forward", lambda layer, x: x), "Linear.forward"),
        (lambda patch: patch.setattr(torch.backends.cudnn, "benchmark", True), "cudnn_benchmark"),
        (lambda patch: patch.setenv("GRADGAUGE_TEST_GAIN", "2"), "variable GRADGAUGE_TEST_GAIN"),
    ],
)
def test_torchs_functions_and_switches_are_guarded(change, name, monkeypatch):
    layer, x, lookup = nn.Linear(2, 2), torch.randn(3, 2), os.getenv

    def fn(x):
        return layer(x) * float(lookup("GRADGAUGE_TEST_GAIN", "1")) + torch.backends.cudnn.benchmark

    compiled = compile(fn, "eager")
    before = compiled(x)
    with monkeypatch.context() as patch:
        change(patch)
        torch.testing.assert_close(compiled(x), fn(x))
    torch.testing.assert_close(compiled(x), before)
    assert compiled.stats.last_retrace.endswith(f"{name} changed")


def test_the_choice_of_attention_kernel_is_followed():
    def second_order(fn):
        (slope,) = torch.autograd.grad(fn(x, x, x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    def attend(*tensors):
        return nn.functional.scaled_dot_product_attention(*tensors)

    compiled, x = compile(attend, "eager", dynamic=False), torch.randn(1, 1, 2, 8, requires_grad=True)
    compiled(x, x, x)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(second_order(compiled), second_order(attend))


def test_new_weights_and_an_earlier_state_need_no_new_trace():
    model, x = Model(), torch.randn(3, 2)
    compiled = compile(model, "eager")
    for training in (True, False, True, False):
        model.train(training).layer.weight = nn.Parameter(torch.randn(2, 2))
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled.stats.traces == 2
    assert compiled.stats.last_retrace == "training changed"


def test_plain_arguments_are_told_apart_by_type_and_sign():
    compiled, x = compile(lambda x, k: 1 / (x * k), "eager"), torch.tensor([2])
    for k in (1, 1.0, True, 0.0, -0.0):
        torch.testing.assert_close(compiled(x, k), 1 / (x * k))


def test_grad_modes_and_autocast_are_followed():
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    compiled = compile(model, "eager")
    modes = [torch.inference_mode, torch.enable_grad, torch.no_grad, lambda: torch.autocast("cpu")]
    for mode in modes * 2:
        with mode():
            seen, expected = compiled(x), model(x)
        torch.testing.assert_close(seen, expected)
        assert (seen.requires_grad, seen.is_inference()) == (expected.requires_grad, expected.is_inference())


def test_the_same_tensor_twice_is_not_two_tensors(agrees):
    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    compiled = compile(lambda a, b: torch.autograd.grad((a * b).sum(), a)[0], "eager")
    torch.testing.assert_close([compiled(x, y), compiled(x, x)], [y, 2 * x])


@pytest.mark.parametrize(
    ("fn", "traces"),
    [
        (lambda x: x.sin().mean(0) / x.shape[0] ** 0.5, 2),
        (lambda x: x * (1.0 / len(x)), 2),
        (lambda x: sum(x[n] for n in range(len(x))), 4),
        (lambda x: x.sin() if x.shape[0] > 6 else x.cos(), 3),
        (lambda x: x.cos() if x.shape[0].__class__ is int else x.sin(), 4),
    ],
    ids=["symbolic", "len", "fixed_by_range", "branch_on_size", "tells_symbols_apart"],
)
def test_a_size_is_symbolic_only_as_far_as_the_function_allows(agrees, fn, traces):
    calls = [(torch.randn(rows, 2, requires_grad=True),) for rows in (5, 7, 9, 1)]
    assert agrees(fn, *calls).stats.traces == traces


def test_sizes_stay_symbolic_through_torchscript(agrees):
    unit = torch.jit.CompilationUnit(
        "def pooled(x, k: int = 2):\n  return x.reshape(x.size(0) * k, -1).sum(1)\n"
    )
    pooled = unit.pooled
    calls = [(torch.randn(rows, 4, requires_grad=True),) for rows in (5, 7)]
    assert agrees(lambda x: pooled(x).sin(), *calls).stats.traces == 1


def test_a_scripted_module_is_trained_and_its_mode_followed(agrees):
    model = jit_script(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    compiled = agrees(model, (torch.randn(5, 2),), (torch.randn(7, 2),))
    assert compiled.stats.traces == 1
    x = torch.randn(5, 2)
    torch.testing.assert_close(compiled.eval()(x), model.eval()(x))


def test_a_branch_on_data_is_traced_once_for_each_way(agrees):
    def fn(x):
        noise = torch.rand(3)
        return x.sin() + noise if x.sum() > 0 else x[: int(x.argmax()) + 1]

    calls = [(torch.tensor([sign, 2.0 * sign, 0.0], requires_grad=True),) for sign in (1, -1, 2, -3)]
    compiled = agrees(fn, *calls)
    assert compiled.stats.traces == 2
    assert "test_guards.py" in compiled.stats.last_retrace


def test_sizes_that_depend_on_the_data_are_symbolic(agrees):
    def fn(x):
        distances = (x[:, None] - x).abs()
        pairs = (distances < 1).triu(1).nonzero()
        h = x * 3
        h[x > 0] = x[x > 0].sin()
        return (x[pairs[:, 0]] * x[pairs[:, 1]]).square(), h[x < 0], pairs.unique()

    calls = [(torch.linspace(-1, 1.1, n).requires_grad_(),) for n in (6, 9, 12)]
    compiled = agrees(fn, *calls, order=2)
    assert compiled.stats.traces == 1 and compiled.stats.in_torch["aten.nonzero.default"]
    none_selected = (-torch.ones(6, requires_grad=True),)
    assert agrees(lambda x: x.masked_select(x > 0), calls[0], none_selected).stats.traces == 2


@pytest.mark.parametrize("half", [torch.triu_indices, torch.tril_indices])
def test_a_list_of_all_pairs_needs_one_trace(agrees, half):
    def fn(x):
        first, second = half(x.shape[0], x.shape[0], 1)
        return x[first] * x[second].sin()

    assert agrees(fn, *[(torch.randn(n, requires_grad=True),) for n in (5, 8, 6)]).stats.traces == 1


def test_a_size_that_the_trace_does_not_fit_is_named_before_any_op_runs(agrees):
    calls = [(torch.linspace(-1, 1, n),) for n in (5, 6)]
    compiled = agrees(lambda x: x[x > 0].sum() + sum(x.unbind()), *calls)
    assert compiled.stats.last_retrace.startswith("the shape of x changed")


@pytest.mark.parametrize(
    ("fn", "traces"), [(lambda x: x.sin(), 1), (lambda x: x.sin() if x.grad_fn else x.cos(), 2)]
)
def test_a_leaf_is_told_from_a_computed_tensor_only_if_the_code_asks(agrees, fn, traces):
    x = torch.randn(3, requires_grad=True)
    assert agrees(fn, (x,), (x * 2,)).stats.traces == traces


def test_an_error_that_depends_on_data_is_still_raised():
    compiled = compile(torch.linalg.cholesky, "eager")
    compiled(torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(-torch.eye(2))


def test_what_the_function_stores_is_stored_on_every_call():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.hidden = 0, torch.zeros(2)

        def forward(self, batch):
            self.calls += 1
            self.hidden = self.hidden + batch["x"] * self.calls
            batch["rows"] = batch.pop("x").shape[0]

    model = Recurrent()
    compiled = compile(model, "eager")
    for _ in range(3):
        compiled(batch := {"x": torch.ones(2)})
    assert (model.calls, model.hidden.tolist(), batch) == (3, [6, 6], {"rows": 2})


def test_containers_come_back_as_their_own_types():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Pair:
        low: torch.Tensor
        rest: tuple

    def fn(data, *, pair):
        return data.set("y", data["x"] * pair.low), Pair(pair.low + 1, (data["x"].max(0), None, "text"))

    compiled = compile(fn, "eager")
    for value in (1.0, 2.0):
        data = TensorDict(x=torch.ones(2), batch_size=[2])
        same, pair = compiled(data, pair=Pair(torch.tensor(value), ()))
        assert same is data and data["y"].tolist() == [value] * 2
        assert (pair.low, pair.rest[0].values, pair.rest[1:]) == (value + 1, 1, (None, "text"))
    assert compiled.stats.traces == 1


def test_a_log_that_the_function_never_reads_stops_causing_traces():
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    model.history = []
    compiled = compile(model, "eager")
    for step in range(8):
        model.history.append(step)
        torch.testing.assert_close(compiled(x), model(x))
    assert compiled.stats.traces <= 3


def test_an_attribute_is_guarded_again_once_it_is_read():
    state = types.SimpleNamespace(steps=0)
    compiled = compile(lambda x, late: x * state.steps if late else x, "eager")
    unread = compile(lambda x, read: read(state) * x, "eager")
    for state.steps in range(4):
        assert compiled(torch.ones(()), state.steps > 1) == max(state.steps, 1)
        assert unread(torch.ones(()), lambda _: 1) == 1
    for state.steps in range(5, 8):
        assert unread(torch.ones(()), lambda held: held.steps) == state.steps


def test_endless_retracing_settles_in_eager_and_keeps_its_traces():
    compiled = compile(lambda x, rate: x * len(range(rate)), "eager")
    with pytest.warns(
        RuntimeWarning, match=r"rate changed, and Python needs its value at test_guards.py:\d+"
    ) as caught:
        for rate in (*range(24), 3):
            assert compiled(torch.ones(()), rate) == rate
    assert (len(caught), compiled.stats.traces, compiled.stats.eager_runs) == (1, 16, 8)


def test_a_solver_whose_every_call_takes_a_new_way_settles_in_eager():
    def solve(y, errors):
        for error in errors.unbind():
            y = y * 1.1 if error < 1 else y / 2
        return y

    compiled = compile(solve, "eager", dynamic=False)
    with pytest.warns(RuntimeWarning, match="the data took another way") as caught:
        for errors in torch.rand(24, 7) * 2:
            torch.testing.assert_close(compiled(torch.ones(2), errors), solve(torch.ones(2), errors))
    assert (len(caught), compiled.stats.traces) == (1, 16)


def assigns_data(x):
    x.data = x + 1


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x[torch.rand(3) > 0.5], "depends on a random draw"),
        (lambda x: x * math.gamma(x.sum()), "float that changes"),
        (lambda x: f"{x.sum().item():.3f}", "float that changes"),
        (lambda x: x * random.random(), "Python or NumPy"),
        (lambda x: x + np.random.rand(), "Python or NumPy"),
        (lambda x: torch.from_numpy(x.numpy()), "real data"),
        (lambda x: torch.rand(3, generator=OWN), "generator of its own"),
        (lambda x: torch.manual_seed(3) and torch.rand(3), "seeds"),
        (lambda x: x * (time.perf_counter_ns() % 10007), "perf_counter_ns"),
        (assigns_data, r"\.data"),
    ],
)
def test_what_cannot_be_traced_runs_in_eager_with_its_line(fn, cause, in_eager):
    line, x = fn.__code__.co_firstlineno + (fn is assigns_data), torch.ones(3)
    with pytest.raises(UsageError, match=rf"test_guards.py:{line}: .*{cause}"):
        compile(fn, "eager", fullgraph=True)(x)
    assert type(x) is torch.Tensor and x.tolist() == [1, 1, 1]
    found = []
    for call in (fn, lambda x: in_eager(compile(fn, "eager"), x, because=f"{cause}.*test_guards.py:{line}")):
        random.seed(0), np.random.seed(0), torch.manual_seed(0), OWN.manual_seed(0)
        found.append(repr([call(x := torch.ones(3)), x, random.random(), np.random.rand(), torch.rand(())]))
    assert found[0] == found[1] or "perf_counter" in cause


@pytest.mark.parametrize("options", [{}, {"allow_unused": True}, {"materialize_grads": True}])
def test_a_gradient_through_the_callers_graph_is_eagers(options, in_eager):
    def residual(u, t):
        (slope,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True, **options)
        return u if slope is None else slope + u

    t = torch.rand(4, requires_grad=True)
    found = in_eager(compile(residual, "eager"), t.sin(), t, because="differentiates in t|raises on copies")
    torch.testing.assert_close(found, t.cos() + t.sin())


def test_an_inner_gradient_runs_in_eager_only_while_its_inputs_are_related(in_eager):
    compiled = compile(lambda x, y: torch.autograd.grad((x * y).sum(), x, retain_graph=True)[0], "eager")
    x, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    assert in_eager(compiled, x, x * 2, because="differentiates in x").tolist() == [4, 4]
    assert compiled(x, other * 2).tolist() == [2, 2] and compiled.stats.forward_runs == 1


@pytest.mark.filterwarnings("ignore:gradgauge")
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("factor", [1.2, 2.2])
def test_resizing_is_eagers_for_short_axes_too(mode, factor):
    def resize(x):
        return nn.functional.interpolate(x, scale_factor=(factor, 1.5), mode=mode)

    compiled = compile(resize, "eager", dynamic=True)
    for rows in (9, 4, 7):
        x = torch.randn(1, 1, rows, 6)
        torch.testing.assert_close(compiled(x), resize(x))
    assert (compiled.stats.forward_runs, compiled.stats.eager_runs) == (2, 1)


def test_the_functions_own_error_comes_through_and_leaves_the_model_whole():
    model = nn.Linear(2, 2)
    weight = model.weight
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        (compiled := compile(model, "eager"))(torch.ones(1, 3))
    compiled(torch.ones(1, 2))
    assert model.weight is weight and compiled.stats.forward_runs == 1


def test_an_error_on_a_call_that_the_backstop_checks_is_no_sign_of_changed_state():
    compiled = compile(nn.Embedding(3, 2), "eager")
    for index in (*[0] * 7, *[5] * 3, 1):
        with pytest.raises(IndexError) if index > 2 else contextlib.nullcontext():
            compiled(torch.tensor([index]))
    assert (compiled.stats.traces, compiled.stats.eager_runs, compiled.stats.verified) == (1, 0, 1)
