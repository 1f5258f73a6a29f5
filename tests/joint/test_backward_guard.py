"""What happens between a forward and its backward gives eager's gradient, or an error."""

import types

import pytest
import torch
from torch import nn
from torch.autograd import grad

from gradgauge.errors import UsageError
from gradgauge.joint import compile, load

pytestmark = pytest.mark.filterwarnings("error:gradgauge")
STRENGTH = 1.0


def function(backward):
    class Custom(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x, held=None):
            ctx.held = held
            return x.clone()

    Custom.backward = staticmethod(lambda ctx, g: (backward(ctx, g), None))
    return Custom


def late_reads():
    """For each way in which a backward reaches state, a function and how to set that state."""
    module, box, space, strength = nn.Identity(), [1.0], types.SimpleNamespace(v=torch.ones(())), 1.0
    module.gain = 1.0
    of_class = function(lambda ctx, g: g * of_class.strength)
    of_module, of_list = function(lambda ctx, g: g * ctx.held.gain), function(lambda ctx, g: g * ctx.held[0])
    of_global, of_cell = function(lambda ctx, g: g * STRENGTH), function(lambda ctx, g: g * strength)

    def set_cell(value):
        nonlocal strength
        strength = value

    def hooked(x):
        (y := x * 2).register_hook(lambda g: g * space.v)
        return y + 1

    return {
        "class": (lambda x: of_class.apply(x, None), lambda v: setattr(of_class, "strength", v)),
        "module": (lambda x: of_module.apply(x, module), lambda v: setattr(module, "gain", v)),
        "list": (lambda x: of_list.apply(x, box), lambda v: box.__setitem__(0, v)),
        "global": (lambda x: of_global.apply(x, None), lambda v: globals().update(STRENGTH=v)),
        "cell": (lambda x: of_cell.apply(x, None), set_cell),
        "hook": (hooked, lambda v: setattr(space, "v", torch.tensor(v))),
    }


@pytest.mark.parametrize("way", late_reads())
def test_a_backward_sees_the_state_of_its_own_time(way, in_eager):
    fn, change = late_reads()[way]
    compiled, x = compile(fn, "eager"), torch.ones(2, requires_grad=True)
    for before, after in ((1.0, None), (2.0, None), (3.0, None), (4.0, 5.0)):
        change(before)
        results = compiled(x), fn(x)
        if after:
            change(after)
        torch.testing.assert_close(*(grad(y.sum(), x) for y in results))
    in_eager(compiled, x, because="its backward reads")


def test_a_backward_sees_a_change_to_the_argument_of_its_own_call():
    scaled, x = function(lambda ctx, g: g * ctx.held["gain"]), torch.ones((), requires_grad=True)
    compiled = compile(lambda x, options: scaled.apply(x, options), "eager")
    compiled(x, {"gain": 1.0})
    y = compiled(x, options := {"gain": 1.0})
    options["gain"] = 3.0
    assert grad(y, x) == (3,) and compiled.stats.traces == 1


def test_a_change_that_the_backward_does_not_read_costs_nothing():
    scaled, model = function(lambda ctx, g: g * ctx.held.gain), nn.Linear(2, 2)
    model.gain, model.steps = 2.0, 0
    compiled = compile(lambda x: scaled.apply(model(x), model), "eager")
    for _ in range(4):
        y = compiled(torch.ones(2))
        model.steps += 1
        model.train(not model.training).train()
        assert grad(y.sum(), model.bias)[0].tolist() == [2, 2]
    assert compiled.stats.forward_runs == 4


def test_a_backward_that_cannot_be_traced_is_found_at_the_call(in_eager):
    seen, x = [], torch.ones(2, requires_grad=True)
    checked = function(lambda ctx, g: g * 0 if g.isnan().any() else g * 2)
    logged = function(lambda ctx, g: seen.append(g) or g * 2)
    for custom in (checked, logged):
        y = in_eager(compile(lambda x, f=custom: f.apply(x, None), "eager"), x, because="backward")
        assert grad(y.sum(), x)[0].tolist() == [2, 2]
    assert len(seen) == 1


NOT_LINEAR = {
    "clamp": lambda ctx, g: g.clamp(-0.1, 0.1),
    "normalise": lambda ctx, g: g / (g * g).sum().sqrt(),
    "decay": lambda ctx, g: g + 0.1,
}


def penalised(f, x, with_value):
    y = f(x)
    (slope,) = grad(y.sum(), x, create_graph=True)
    return grad(100 * slope.square().sum() + (y.square().sum() if with_value else 0), x)


@pytest.mark.parametrize("kind", [*NOT_LINEAR, "linear"])
def test_a_backward_that_is_not_linear_never_runs_in_parts(kind, in_eager):
    custom = function(NOT_LINEAR.get(kind, lambda ctx, g: -2 * g))

    def fn(x):
        return custom.apply(x * x, None).sin()

    compiled, x = compile(fn, "eager"), torch.rand(3, requires_grad=True)
    torch.testing.assert_close(penalised(compiled, x, False), penalised(fn, x, False))
    if kind == "linear":
        torch.testing.assert_close(penalised(compiled, x, True), penalised(fn, x, True))
        return
    with pytest.raises(UsageError, match=r"test_backward_guard.py:\d+.*not linear"):
        penalised(compiled, x, True)
    in_eager(compiled, x, because="not linear")


@pytest.mark.parametrize("backward", [NOT_LINEAR["clamp"], lambda ctx, g: torch.ones_like(g)])
def test_such_a_backward_is_refused_only_where_two_results_feed_it_apart(backward):
    clipped = function(backward)

    def fn(x):
        inner = clipped.apply(x, None)
        low = inner * inner
        return low, inner * low

    compiled, x = compile(fn, "eager"), torch.ones(2, requires_grad=True)
    torch.testing.assert_close(*(grad(sum(f(x)).sum(), x) for f in (compiled, fn)))
    low, high = compiled(x)
    low.retain_grad()
    with pytest.raises(UsageError, match="not linear"):
        high.sum().backward()


@pytest.mark.parametrize("watch", [lambda y: y.register_hook(torch.neg), torch.Tensor.retain_grad])
@pytest.mark.parametrize("op", [torch.tanh, torch.sin])
def test_a_second_derivative_never_misses_a_hook_on_a_result(op, watch):
    def observe(f):
        watch(y := f(x))
        return grad(grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    compiled, x = compile(op, "eager"), torch.randn(3, requires_grad=True)
    if op is torch.sin:  # which does not save its result
        torch.testing.assert_close(observe(compiled), observe(op))
        return
    with pytest.raises(UsageError, match="passes a result that has a hook"):
        observe(compiled)
    with pytest.warns(RuntimeWarning, match="in eager"):
        torch.testing.assert_close(observe(compiled), observe(op))


def test_a_loaded_model_refuses_a_second_derivative_that_would_miss_a_hook(tmp_path):
    def second(model, hook=None):
        y = model(x)
        if hook:
            y.register_hook(hook)
        return grad(grad(y.sum(), x, create_graph=True)[0].sum(), x)

    compiled, x = compile(torch.tanh, "eager"), torch.rand(3, requires_grad=True)
    expected = second(compiled)
    compiled.save(tmp_path / "model.joint")
    loaded = load(tmp_path / "model.joint")
    torch.testing.assert_close(second(loaded), expected)
    with pytest.raises(UsageError, match="has a hook"):
        second(loaded, lambda gradient: gradient * 2)
