"""What a call is inside of, and what it leaves switched, is as in eager."""

import functools
import logging

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gradgauge.base import compat
from gradgauge.errors import UsageError
from gradgauge.joint import compile


class Tripling(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] * 3 if func is torch.neg else func(*args, **(kwargs or {}))


class TriplingKernels(compat.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return args[0] * 3 if op is torch.ops.aten.neg.default else op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [Tripling, TriplingKernels])
def test_a_mode_of_the_callers_sees_each_op(mode, in_eager):
    compiled, x = compile(torch.neg, "eager"), torch.ones(())
    assert compiled(x) == -1
    with mode():
        assert in_eager(compiled, x, because=mode.__name__) == 3
    assert compiled(x) == -1
    assert compiled.stats.forward_runs == 2


def test_code_that_asks_for_inference_mode_hears_of_it(in_eager):
    compiled, x = compile(lambda x: x + torch.is_inference_mode_enabled(), "eager"), torch.ones(())
    with torch.no_grad():
        assert compiled(x) == 1
    with torch.inference_mode():
        assert in_eager(compiled, x, because="inference mode") == 2


def test_gradients_that_the_function_turns_on_stay_on():
    def force(x):
        torch.set_grad_enabled(True)
        return torch.autograd.grad(x.square().sum(), x)[0]

    compiled = compile(force, "eager", fullgraph=True)
    for _ in range(2):
        with torch.no_grad():
            assert compiled(torch.ones((), requires_grad=True)) == 2
            assert torch.is_grad_enabled()


def test_a_method_that_is_patched_onto_tensor_is_followed(monkeypatch):
    compiled, x = compile(lambda x: x.neg(), "eager", fullgraph=True), torch.ones(())
    assert compiled(x) == -1
    monkeypatch.setattr(torch.Tensor, "neg", lambda x: x * 3)
    assert compiled(x) == 3


@pytest.mark.parametrize("size", [None, 8])
def test_a_cleared_cache_is_filled_again(size):
    @functools.lru_cache(size)
    def noise():
        return torch.rand(())

    compiled, x = compile(lambda x: x * noise(), "eager"), torch.ones(())
    for _ in range(2):
        noise.cache_clear()
        assert [noise() for _ in range(9)] == [compiled(x)] * 9
    assert compiled.stats.eager_runs == 0


def test_a_result_keeps_the_attributes_that_it_was_given():
    def fn(x):
        y = x * 2
        y.unit, y.error = "eV", x * 3
        return y

    compiled = compile(fn, "eager", fullgraph=True)
    for value in (1.0, 2.0):
        x = torch.tensor(value, requires_grad=True)
        y = compiled(x)
        assert (y.unit, y.error, torch.autograd.grad(y + y.error, x)[0]) == ("eV", 3 * value, 5)


def test_cached_parametrisations_get_their_gradients(in_eager):
    model = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    with torch.nn.utils.parametrize.cached():
        y = in_eager(compile(model, "eager"), torch.ones(2), because="cached")
    found = [torch.autograd.grad(z.sum(), model.parameters()) for z in (y, model(torch.ones(2)))]
    torch.testing.assert_close(*found)


def test_a_cached_function_of_the_weights_gets_its_gradient(in_eager):
    weight = torch.ones((), requires_grad=True)
    doubled = functools.cache(lambda: weight * 2)
    in_eager(compile(lambda x: x * doubled(), "eager"), torch.ones(()), because="cannot reach").backward()
    assert weight.grad == 2


def test_a_gradient_that_a_hidden_cache_would_lose_is_an_error(in_eager):
    weight = torch.ones((), requires_grad=True)
    hidden = logging.Filter()  # the walk enters nothing from `logging`

    def fn(x):
        if not hasattr(hidden, "doubled"):
            hidden.doubled = weight * 2
        return x * hidden.doubled

    with pytest.raises(UsageError, match="would be lost"):
        in_eager(compile(fn, "eager"), torch.ones(()), because="cannot reach").backward()


def test_a_dataset_that_grows_is_followed():
    loader = torch.utils.data.DataLoader([1, 2], batch_size=8)
    compiled = compile(lambda x: x / len(loader.dataset), "eager", fullgraph=True)
    assert compiled(torch.ones(())) == 1 / 2
    loader.dataset.extend([3, 4])
    assert compiled(torch.ones(())) == 1 / 4


@pytest.mark.parametrize("base", [float, str, tuple])
def test_an_attribute_of_a_plain_value_is_guarded(base):
    value = type("Tagged", (base,), {})()
    compiled = compile(lambda x: x * value.scale, "eager", fullgraph=True)
    for scale in (2.0, 3.0):
        value.scale = scale
        assert compiled(torch.ones(())) == scale
