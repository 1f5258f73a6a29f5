"""`mode="reduce-overhead"`, with a stand-in for Inductor that overwrites its results as CUDA graphs do."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import gradgauge
from gradgauge.backends.dynamo import TorchCompile
from planting import judged, leaf

MODEL = nn.Sequential(nn.Linear(3, 3), nn.Tanh())


class Pool:
    """A forward spoils whatever the step before it made, unless that step still awaits its backward."""

    scale = 1.0  # of the gradients

    def __init__(self):
        self._made, self._awaits_backward = [], False

    def compiler(self, is_forward):
        def compile_(graph, _):
            def run(*inputs):
                while is_forward and self._made and not self._awaits_backward:
                    self._made.pop().fill_(torch.nan)
                self._awaits_backward = is_forward
                scale = 1.0 if is_forward else self.scale
                made = [x if x is None else x * scale for x in graph(*inputs)]
                self._made += [torch.from_numpy(x.numpy()) for x in made if x is not None]
                return made

            return make_boxed_func(run)

        return compile_


@pytest.fixture
def pool(monkeypatch):
    pool = Pool()
    backend = aot_autograd(fw_compiler=pool.compiler(True), bw_compiler=pool.compiler(False))
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda self, *given: backend(*given))
    return pool


def test_reduce_overhead_is_judged_and_timed(pool):
    backend = TorchCompile("inductor", mode="reduce-overhead")
    results = gradgauge.check(
        MODEL, (leaf(4, 3),), backends=[backend], probes="first_order", isolate=False, timing=True
    )
    assert results.cells[0].verdict == "ok", results.cells[0].detail
    assert len(results.timings) == 1


def test_the_copies_hide_no_wrong_gradient(pool):
    pool.scale = 1.01
    assert judged(MODEL, (leaf(4, 3),), TorchCompile("inductor", mode="reduce-overhead")).verdict == "wrong"


def test_a_backend_that_overwrites_its_gradients_unannounced_is_wrong(pool):
    assert judged(MODEL, (leaf(4, 3),), TorchCompile("inductor")).verdict == "wrong"


def test_a_result_outlives_the_next_judged_call_and_a_view_of_an_argument_stays_one(pool):
    compiled = TorchCompile("inductor", mode="reduce-overhead").compile(lambda x: (x.sin(), x[0]), (), {})
    x = leaf(2, 3)
    with compiled.watching():
        sine, view = compiled.fn(x)
        sine.sum().backward()
        compiled.fn(x)
    torch.testing.assert_close(sine, x.sin())
    assert view.data_ptr() == x.data_ptr()


@pytest.mark.parametrize(("captures", "verdict"), [(True, "ok"), (False, "not_compiled")])
def test_inductor_cudagraphs_passes_only_if_a_graph_was_captured(pool, monkeypatch, captures, verdict):
    assert judged(MODEL, (leaf(4, 3),), "inductor_cudagraphs").verdict == "unavailable"
    monkeypatch.setattr("gradgauge.backends.cudagraphs.CudaGraphs.unavailable", lambda self, device: None)
    monkeypatch.setattr("gradgauge.backends.cudagraphs._uses_cuda_graphs", lambda: captures)
    assert judged(MODEL, (leaf(4, 3),), "inductor_cudagraphs").verdict == verdict
