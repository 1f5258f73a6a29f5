"""`precompile` and `compiled_autograd`, and backends that a release lacks."""

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.backends.compiled_autograd import CompiledAutograd
from gradgauge.errors import UsageError
from planting import judged, leaf, slipping

needs_precompile = pytest.mark.skipif(
    not hasattr(getattr(torch.compiler, "precompile", None), "DynamoTracer"),
    reason=f"torch {torch.__version__} has no torch.compiler.precompile.DynamoTracer",
)


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh())


def test_compiled_autograd_runs_each_backward_as_a_graph_and_is_left_off():
    cell = judged(mlp(), (leaf(2, 3),), CompiledAutograd("aot_eager"))
    assert cell.verdict == "ok", cell.detail
    assert cell.evidence["backward"] >= 5 and cell.evidence["backward_graphs"] >= 1
    assert not torch._dynamo.compiled_autograd.compiled_autograd_enabled


def test_a_fault_that_only_a_captured_backward_has_is_found():
    hooked = torch.compiler.disable(
        lambda y: y.register_hook(lambda g: g / 2 if torch.compiler.is_dynamo_compiling() else g)
    )

    def fn(x):
        hooked(y := x.sin())
        return y.exp()

    assert judged(fn, (leaf(3),), "aot_eager").verdict == "ok"
    assert judged(fn, (leaf(3),), CompiledAutograd("aot_eager")).verdict == "wrong"


@needs_precompile
def test_a_precompiled_module_is_right_here_and_in_a_new_process_and_refuses_other_sizes():
    probes = ["first_order", "reload", "reshape"]
    cells = gradgauge.check(mlp(), (leaf(2, 3),), backends="precompile", probes=probes).cells
    assert [cell.verdict for cell in cells] == ["ok", "ok", "error"], [cell.detail for cell in cells]
    assert all(cell.evidence["forward"] > 0 and cell.evidence["backward"] > 0 for cell in cells)
    assert "the gradient for 0.weight" in {tensor.name for tensor in cells[1].tensors}


@needs_precompile
def test_a_fault_in_an_artifact_is_found():
    assert judged(lambda x: slipping(x).sin(), (leaf(3),), "precompile").verdict == "wrong"


@pytest.mark.parametrize("backend", ["jit_script", "jit_trace", "fuser_nnc", "fuser_legacy", "fuser_onednn"])
def test_without_torchscript_a_backend_names_the_command_that_runs_it(backend, monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    cell = judged(torch.sin, (leaf(3),), backend)
    assert cell.verdict == "unavailable"
    assert f"--backend {backend} --torch 2.13`" in cell.detail


def test_without_precompile_its_backend_names_the_command_that_runs_it(monkeypatch):
    monkeypatch.setattr("gradgauge.backends.precompile._precompile", None)
    cell = judged(torch.sin, (leaf(3),), "precompile")
    assert (cell.verdict, "--backend precompile --torch 2.16`" in cell.detail) == ("unavailable", True)


def test_a_case_that_scripts_is_sent_to_a_release_that_can(monkeypatch):
    monkeypatch.delattr(torch.jit, "script", raising=False)
    with pytest.raises(UsageError, match=r"no TorchScript.*--torch 2\.13"):
        judged(lambda x: torch.jit.script(torch.sin)(x), (leaf(3),))
