import random

import pytest
import sympy
import torch
from torch._inductor import config
from torch._inductor.codecache import CppPythonBindingsCodeCache
from torch._inductor.codegen import cpp
from torch.utils._sympy.functions import FloorDiv

import gradgauge
from gradgauge.engines import inductor_kernels
from gradgauge.engines.inductor_strides import quick_strides


@pytest.mark.parametrize("threads", [1, 2])
def test_a_graphs_kernels_share_a_library_for_each_thread_of_the_build(threads, monkeypatch, tmp_path):
    def layers(x, weight):
        return ((x.sin() @ weight).relu() @ weight).exp().sum(0)

    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(inductor_kernels, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(CppPythonBindingsCodeCache, "cache", {})
    inputs = torch.randn(9, 8), torch.randn(8, 8) / 4
    with config.patch(compile_threads=threads, worker_start_method="fork"):
        torch.testing.assert_close(gradgauge.compile(layers)(*inputs), layers(*inputs))
    assert len(CppPythonBindingsCodeCache.cache) == threads


def test_quick_strides_are_inductors_own():
    chance, (row, column, size) = random.Random(0), sympy.symbols("x0 x1 ks0", integer=True, nonnegative=True)
    factors = [1, 3, row, column, size, size + 1, FloorDiv(column, 16), FloorDiv(size, 2)]
    for _ in range(40):
        index = sympy.Add(*(chance.choice(factors) * chance.choice(factors) for _ in range(3)))
        with quick_strides():
            found = cpp.stride_at_vec_range(index, column, 16)
        assert sympy.expand(found - cpp.stride_at_vec_range(index, column, 16)) == 0
