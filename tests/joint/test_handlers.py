"""A graph has no `except`. A function that has one must still go the way that it goes in eager."""

import contextlib
import math
import warnings

import pytest
import torch
from torch.nn import functional

from gradgauge.joint import compile


def pair(first):
    return torch.tensor([first, 2.0], requires_grad=True)


def assert_like_eager(fn, *calls, engine="eager"):
    compiled = compile(fn, engine)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gradgauge runs this call in eager")
        for args in calls:
            found = [(y := f(*args), torch.autograd.grad(y.sum(), args[0])) for f in (compiled, fn)]
            torch.testing.assert_close(*found, equal_nan=True)
    return compiled


def or_else(fn):
    def handled(x, *rest):
        try:
            return fn(x, *rest)
        except Exception:
            return x * 1

    return handled


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        with contextlib.suppress(RuntimeError):
            return gradient * int(ctx.saved_tensors[0].detach().numpy()[0] > 0)
        return gradient


def force(x):
    return torch.autograd.grad(Gate.apply(x).square().sum(), x)[0] * x


@pytest.mark.parametrize(
    "fn",
    [
        or_else(lambda x: x * int(x.detach().numpy()[0] > 0)),
        or_else(lambda x: x * (x.detach().to_sparse().values().numel() - 1)),
        Gate.apply,
        force,
    ],
    ids=["numpy", "sparse", "backward", "own backward"],
)
def test_an_error_that_only_the_trace_has_is_not_handled(fn):
    assert assert_like_eager(fn, (pair(1.0),), (pair(0.0),)).stats.eager_runs == 2


def test_a_size_is_still_a_key():
    fn = or_else(lambda x: x * {7: 5.0}.get(len(x), 1.0))
    calls = [(torch.ones(n, requires_grad=True),) for n in (5, 6, 7)]
    assert assert_like_eager(fn, *calls).stats.eager_runs == 0


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda x: torch.linalg.svdvals(x.diag()), 1.0, math.nan),
        (lambda x: x[x.detach().long()[:1]] * 3, 1.0, 5.0),
        (lambda x: functional.binary_cross_entropy(x / 4, torch.ones(2)), 1.0, 5.0),
    ],
    ids=["svd", "index", "probability"],
)
def test_only_the_call_whose_data_is_rejected_runs_in_eager(fn, good, bad):
    calls = [(pair(good),)] * 7 + [(pair(bad),), (pair(good),)]  # the backstop has the eighth
    assert assert_like_eager(or_else(fn), *calls).stats.eager_runs == 1


@pytest.mark.parametrize(
    ("fn", "engine"),
    [
        (lambda x: (x[x.detach().long()[:1]], x * 3)[1], "eager"),
        (lambda x: x * (1 / (5 - x[0].item())), "eager"),
        (lambda x: functional.binary_cross_entropy(x / 4, torch.ones(2)), "inductor"),
    ],
    ids=["unused", "item", "decomposed"],
)
def test_an_error_that_a_graph_would_lose_reaches_its_handler(fn, engine):
    assert_like_eager(or_else(fn), (pair(1.0),), (pair(5.0),), engine=engine)


@pytest.mark.parametrize("fn", [lambda x, n: x * (1 / n), lambda x, n: (math.log(n), x * 3)[1]])
def test_an_error_of_a_changing_number_holds_for_that_value_alone(fn):
    calls = [(pair(1.0), n) for n in (1.0, 2.0, 3.0, 0.0, -1.0, 4.0)]
    assert assert_like_eager(or_else(fn), *calls).stats.eager_runs == 0


def test_an_error_that_sizes_cause_is_compiled():
    calls = [(torch.ones(n, requires_grad=True),) for n in (4, 6, 5, 7, 8)]
    assert assert_like_eager(or_else(lambda x: x.view(2, -1).sum(0)), *calls).stats.eager_runs == 0


def test_a_handler_that_only_reports_changes_nothing():
    def fn(x):
        try:
            return x * (1 / x[0].item())
        except Exception as error:
            raise ValueError("no scale") from error

    assert assert_like_eager(fn, (pair(1.0),), (pair(3.0),)).stats.eager_runs == 0


def test_a_fractional_power_of_a_negative_item_is_complex():
    calls = [(pair(first),) for first in (4.0, -4.0, 9.0)]
    assert assert_like_eager(lambda x: x * abs(x[0].item() ** 0.5), *calls).stats.eager_runs == 1


@pytest.mark.parametrize(
    ("arithmetic", "error"),
    [
        (lambda a: 1 / a, ZeroDivisionError),
        (lambda a: 3.0 % a, ZeroDivisionError),
        (lambda a: math.log(a), ValueError),
        (lambda a: math.exp(800 * (1 - a)), OverflowError),
    ],
)
def test_arithmetic_on_an_item_raises_as_in_python(arithmetic, error):
    def fn(x):
        return x * arithmetic(x[0].item())

    compiled = assert_like_eager(fn, (pair(1.0),), (pair(2.0),), (pair(math.nan),))
    with pytest.raises(error):
        compiled(pair(0.0))
    torch.testing.assert_close(compiled(pair(3.0)), fn(pair(3.0)))
    assert (compiled.stats.traces, compiled.stats.eager_runs) == (1, 0)


def test_a_class_pattern_sees_the_float_of_an_item():
    def fn(x):
        match scale := x[0].item():
            case torch.Tensor():
                return x * 1
        return x * scale

    assert_like_eager(fn, (pair(1.0),), (pair(3.0),))
