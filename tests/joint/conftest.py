import copy

import pytest
import torch

from gradgauge.base.objects import pytree
from gradgauge.joint import compile


@pytest.fixture(autouse=True)
def _seeded_with_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", str(tmp_path / "cache"))
    torch.manual_seed(0)


def _observed(fn, owner, args, order):
    """Results, inputs and buffers afterwards, and gradients up to `order`."""
    leaves = []

    def fresh(tensor):
        leaves.append(tensor.detach().clone().requires_grad_(tensor.requires_grad))
        return leaves[-1] if tensor.is_leaf else leaves[-1].clone()

    args = pytree.map_tensors(fresh, args)
    torch.manual_seed(1)
    results = pytree.tensors(fn(*args))
    seen = [*results, *pytree.tensors(args), torch.rand(1)]
    if isinstance(owner, torch.nn.Module):
        leaves += owner.parameters()
        seen += owner.buffers()
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for _ in range(order):
        results = [y for y in results if y is not None and y.requires_grad]
        if results:
            cotangents = [torch.rand(y.shape, dtype=y.dtype, device=y.device) for y in results]
            results = torch.autograd.grad(
                results, leaves, cotangents, create_graph=order > 1, allow_unused=True
            )
            seen += results
    return seen


@pytest.fixture
def agrees():
    """Compiles a copy of `fn`, puts each set of arguments to both, and returns the compiled one."""

    def check(fn, *calls, order=1, engine="eager", **options):
        duplicate = copy.deepcopy(fn)
        compiled = compile(duplicate, engine, **options)
        for args in calls:
            expected, seen = _observed(fn, fn, args, order), _observed(compiled, duplicate, args, order)
            torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
            assert [y is not None and y.requires_grad for y in seen] == [
                y is not None and y.requires_grad for y in expected
            ]
        assert compiled.stats.forward_runs >= len(calls)
        return compiled

    return check


@pytest.fixture
def in_eager():
    """Makes a call that must run in eager, and say why."""

    def call(compiled, *args, because):
        before = compiled.stats.eager_runs
        with pytest.warns(RuntimeWarning, match=f"in eager, because .*{because}"):
            result = compiled(*args)
        assert compiled.stats.eager_runs == before + 1
        return result

    return call
