"""A parameter is judged wherever Python holds it."""

import collections
import functools
import queue
import threading
import types

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.errors import is_user_file
from planting import judged, tap


class Slotted:
    __slots__ = ("weight",)


def in_default(weight):
    return lambda x, w=weight: x * w.sin()


def in_keyword_default(weight):
    return lambda x, *, w=weight: x * w.sin()


def in_slots(weight):
    box = Slotted()
    box.weight = weight
    return lambda x: x * box.weight.sin()


def in_deque(weight):
    box = collections.deque([weight])
    return lambda x: x * box[0].sin()


def in_set(weight):
    box = {weight, *(nn.Parameter(torch.randn(3)) for _ in range(3))}
    return lambda x: sum((x * each.sin()).double() for each in box).float()


def in_class(weight):
    class Layer(nn.Module):
        shared = weight

        def forward(self, x):
            return x * self.shared.sin()

    return Layer()


def in_function_attribute(weight):
    def fn(x):
        return x * fn.weight.sin()

    fn.weight = weight
    return fn


def in_mapping_proxy(weight):
    box = types.MappingProxyType({"w": weight})
    return lambda x: x * box["w"].sin()


def in_thread_local(weight):
    box = threading.local()
    box.weight = weight
    return lambda x: x * box.weight.sin()


def in_queue(weight):
    box = queue.Queue()
    box.put(weight)
    return lambda x: x * box.queue[0].sin()


def in_cache(weight):
    pending = [weight]
    cached = functools.cache(lambda: pending.pop())
    cached()
    return lambda x: x * cached().sin()


PLACES = [value for name, value in list(globals().items()) if name.startswith("in_")]


class DoublingSine(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return tap(result, lambda g: 2 * g) if func is torch.Tensor.sin else result


def doubling(fn):
    def run(*args):
        with DoublingSine():
            return fn(*args)

    return run


@pytest.mark.parametrize("place", PLACES)
def test_a_doubled_gradient_is_caught_and_the_users_parameter_is_untouched(place):
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(2, 3, requires_grad=True)
    weight.grad, before = torch.ones(3), weight.detach().clone()
    fn = place(weight)
    assert judged(fn, (x,), doubling).verdict == "wrong"
    for probe in ("first_order", "switch"):
        assert judged(fn, (x,), probe=probe).verdict == "ok"
    assert (weight.grad.tolist(), weight.requires_grad, weight.equal(before)) == ([1, 1, 1], True, True)


@pytest.mark.parametrize("place", [in_default, in_slots, in_deque, in_class, in_function_attribute])
def test_the_compiler_and_the_dry_run_find_it_too(place):
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(2, 3)
    fn = place(weight)
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x).sum(), weight) for f in (gradgauge.compile(fn, "eager"), fn))
    )
    assert "backward" in gradgauge.partition(fn, (x,), engine="onnxruntime").graphs
    assert weight.grad is None


def test_a_leaf_that_only_a_later_call_reaches_is_never_a_pass():
    weight = nn.Parameter(torch.randn(3))
    rare = in_cache(weight)
    cell = judged(
        lambda x: x * 2 if len(x) == 2 else rare(x), (torch.randn(2, 3, requires_grad=True),), probe="reshape"
    )
    assert (cell.verdict, weight.grad) == ("inconclusive", None)


def test_a_package_that_pip_put_into_any_folder_is_a_library(tmp_path):
    (tmp_path / "models-1.0.dist-info").mkdir()
    (tmp_path / "models-1.0.dist-info" / "RECORD").write_text("models/layers/dense.py,,\n")
    assert not is_user_file(str(tmp_path / "models" / "layers" / "dense.py"))
    assert is_user_file(str(tmp_path / "mine" / "model.py"))
