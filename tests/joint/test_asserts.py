"""Data that a kernel rejects in eager raises the same error, even where the graph needs no such kernel."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from gradgauge.joint import compile, load

X = torch.linspace(0.1, 0.9, 25).view(5, 5).requires_grad_()
GOOD, LARGE, NEGATIVE = (torch.tensor([0, 1, 2, 3, last]) for last in (1, 9, -1))
P = torch.linspace(0.1, 0.5, 5)
UNSIGNED, SIGNED = (GOOD, LARGE, NEGATIVE), (NEGATIVE, LARGE, -LARGE)
PROBABILITIES = (P * 2, P * 2.2, -P, P * math.nan)


@torch.library.custom_op("test_asserts::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise ValueError("negative")
    return x.clone()


positive.register_fake(torch.empty_like)

# The first data is accepted, and the rest is not.
OPS = {
    "index": (lambda x, i: x[:, i], SIGNED),
    "index_put": (lambda x, i: x.index_put((i,), x, accumulate=True), SIGNED),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1.0), SIGNED),
    "take": (lambda x, i: x.take(i * 5), SIGNED),
    "index_select": (lambda x, i: x.index_select(0, i), UNSIGNED),
    "index_add_": (lambda x, i: x.clone().index_add_(0, i, x), UNSIGNED),
    "index_copy": (lambda x, i: x.index_copy(0, i, torch.ones(5, 5)), UNSIGNED),
    "gather": (lambda x, i: x.gather(1, i[:, None]), UNSIGNED),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[:, None].expand(5, 5), x), UNSIGNED),
    "embedding": (lambda x, i: functional.embedding(i, x), UNSIGNED),
    "embedding_bag": (lambda x, i: functional.embedding_bag(i[:, None], x), UNSIGNED),
    "nll_loss": (
        lambda x, i: functional.nll_loss(x, i, ignore_index=-9, reduction="none"),
        (GOOD * -9 * (GOOD == 1), LARGE, NEGATIVE),
    ),
    "multi_margin": (lambda x, i: functional.multi_margin_loss(x, i, reduction="none"), UNSIGNED),
    "max_unpool": (lambda x, i: functional.max_unpool1d(x[:1], i[None], 1)[0], UNSIGNED),
    "repeat": (lambda x, i: x.repeat_interleave(i, 0, output_size=7), UNSIGNED),
    "trunc": (lambda x, i: x * torch.div(i + 7, i + 1, rounding_mode="trunc"), (GOOD, NEGATIVE)),
    "remainder": (lambda x, i: x * (7 % (i + 1)), (GOOD, NEGATIVE)),
    "bce": (lambda x, p: functional.binary_cross_entropy(p, x[0], reduction="none"), PROBABILITIES),
    "bernoulli": (lambda x, p: x * torch.bernoulli(p), PROBABILITIES),
    "svd": (lambda x, p: torch.linalg.svdvals(x + p), (P, P * math.nan)),
    "custom": (lambda x, p: x * positive(p), (P, -P)),
}


def assert_raises_like_eager(fn, data, engine):
    good, *bads = data
    compiled = compile(fn, engine)
    compiled(X, good)
    for bad in bads:
        with pytest.raises(Exception) as eagers:
            fn(X, bad)
        with pytest.raises(eagers.type) as ours:
            compiled(X, bad)
        assert str(ours.value) == str(eagers.value)
    found = [(torch.manual_seed(0), f(X, good))[1] for f in (compiled, fn)]
    torch.testing.assert_close(*found)
    assert (compiled.stats.traces, compiled.stats.eager_runs) == (1, 0)


@pytest.mark.parametrize("name", OPS)
def test_an_op_whose_result_is_not_used_still_raises(name):
    op, data = OPS[name]
    assert_raises_like_eager(lambda x, given: (op(x, given), x * 2)[1], data, "eager")


@pytest.mark.parametrize("name", ["index_select", "index_add_", "trunc", "bce"])
def test_inductor_raises_for_an_element_that_it_would_not_read(name):
    op, data = OPS[name]
    assert_raises_like_eager(lambda x, given: op(x, given)[0] * 2, data, "inductor")


def test_a_range_follows_a_symbolic_size():
    compiled = compile(lambda x, i: (x[i], x * 2)[1], "eager")
    compiled(torch.ones(12), LARGE), compiled(torch.ones(10), LARGE)
    with pytest.raises(IndexError):
        compiled(torch.ones(9), LARGE)
    assert compiled.stats.traces == 1


def test_each_sample_of_a_vmap_is_checked():
    batched = torch.vmap(compile(lambda x, i: (x.index_select(0, i), x * 2)[1], "eager"), (None, 0))
    batched(X, torch.stack([GOOD, GOOD]))
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        batched(X, torch.stack([GOOD, LARGE]))


def test_a_custom_backward_is_checked():
    class Reordered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, order):
            ctx.save_for_backward(order)
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient.index_select(0, *ctx.saved_tensors), None

    compiled = compile(lambda x, order: Reordered.apply(x, order))
    torch.autograd.grad(compiled(X, GOOD).sum(), X)
    with pytest.raises(RuntimeError, match=r"out of range at test_asserts\.py"):
        torch.autograd.grad(compiled(X, NEGATIVE).sum(), X)


def test_a_loaded_model_is_checked(tmp_path):
    compiled = compile(lambda x, i: (x.index_select(0, i), x * 2)[1], "eager")
    compiled(X, GOOD)
    compiled.save(tmp_path / "model.joint")
    with pytest.raises(RuntimeError, match=r"out of range at test_asserts\.py"):
        load(tmp_path / "model.joint")(X, NEGATIVE)


_IN_PARALLEL = """
import torch, gradgauge

def fn(x, i):
    few = x[i[:3], :2].sum(0)
    return x[i].tanh(), x[i, 0].sum(), few, torch.zeros_like(x).index_put((i,), x[:1].exp(), accumulate=True)

torch.set_num_threads(2)
compiled, x, good = gradgauge.compile(fn), torch.rand(5000, 64), torch.randint(5000, (40000,))
compiled(x, good)
for place in (0, 39999):
    try:
        compiled(x, good.index_fill(0, torch.tensor(place), 6000))
    except IndexError:
        print("raised")
torch.testing.assert_close(compiled(x, good), fn(x, good), rtol=1e-4, atol=1e-4)
assert compiled.stats.eager_runs == 0
"""


def test_an_index_in_a_parallel_loop_does_not_abort_the_process():
    done = subprocess.run([sys.executable, "-c", _IN_PARALLEL], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.split()) == (0, ["raised"] * 2), done.stderr
