"""Capture by `torch.cuda.graph`, saving and exporting, on a real GPU."""

import copy

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.scenarios import pinn

pytestmark = pytest.mark.cuda


def twins(model):
    """The compiled model, and a copy for eager."""
    return gradgauge.compile(model.cuda()), copy.deepcopy(model)


def test_a_step_captured_by_hand_replays_eagers_gradients_on_new_data():
    def step(model):
        return torch.autograd.grad(model(points), list(model.parameters()))

    compiled, plain = twins(pinn.case(points=64, width=16).fn)
    points, graph = torch.rand(64, 2, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(compiled), step(compiled)
    with torch.cuda.graph(graph):
        gradients = step(compiled)
    points.uniform_()
    graph.replay()
    torch.testing.assert_close(gradients, step(plain), rtol=1e-3, atol=1e-4)
    assert not compiled.stats.eager_runs


def test_a_saved_model_and_an_exported_one_run_on_the_gpu(tmp_path):
    compiled, plain = twins(nn.Sequential(nn.Linear(8, 32), nn.Tanh()).requires_grad_(False))
    compiled(x := torch.randn(16, 8, device="cuda"))
    compiled.save(tmp_path / "model.joint")
    compiled.export(tmp_path / "model.pt2")
    loaded = (
        gradgauge.joint.load(tmp_path / "model.joint"),
        torch._inductor.aoti_load_package(str(tmp_path / "model.pt2")),
    )
    for model in loaded:
        torch.testing.assert_close(model(x), plain(x))
