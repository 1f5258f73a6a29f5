"""`gradgauge.compile` records, differentiates and lowers the ops that only CUDA runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fake_cuda import GPU, fake_gpu
from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.engines import find_engine
from gradgauge.joint.ir.to_fx import lower
from gradgauge.joint.record.interception import Interceptor
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.record.substitutes import patched


class Flattening(nn.LSTM):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)


class Sampler(nn.Module):
    def forward(self, x, grid):
        """With cuDNN, `grid_sample` calls this op. The CPU wheel lacks that choice."""
        return torch.cudnn_grid_sampler(x, grid) if x.is_cuda else F.grid_sample(x, grid, align_corners=True)


def results_and_gradients(model, tensors, create_graph):
    weights = dict(zip(dict(model.named_parameters()), tensors, strict=False))
    results = pytree.tensors(torch.func.functional_call(model, weights, (*tensors[len(weights) :],)))
    loss = sum(y.square().sum() for y in results)
    return [*results, *torch.autograd.grad(loss, tensors, create_graph=create_graph)]


@pytest.mark.parametrize(
    ("make", "shapes", "create_graph", "op"),
    [
        (lambda: nn.GRUCell(3, 4), [(2, 3)], False, "_thnn_fused_gru_cell_backward"),
        (lambda: nn.GRUCell(3, 4, bias=False), [(2, 3)], False, "_thnn_fused_gru_cell_backward"),
        (lambda: nn.GRU(3, 4), [(2, 5, 3)], True, "sigmoid"),
        (lambda: Flattening(3, 4), [(2, 5, 3)], False, "sigmoid"),
        (Sampler, [(2, 3, 4, 5), (2, 6, 7, 2)], False, "cudnn_grid_sampler_backward"),
    ],
    ids=["gru_cell", "without_bias", "gru", "flatten_parameters", "grid_sample"],
)
def test_a_layer_is_traced_with_cudas_kernels(make, shapes, create_graph, op, monkeypatch):
    model = make()
    if isinstance(model, nn.LSTM) and torch.__version__ < "2.12":
        pytest.skip("this torch lacks a decomposition of LSTM that gives its state eager's sizes")
    tensors = [*model.parameters(), *(torch.randn(shape, requires_grad=True) for shape in shapes)]
    on_cpu = results_and_gradients(model, tensors, create_graph)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: tensor.is_cuda)
    recorder = Recorder(find_engine("eager").decompositions())
    with fake_gpu():
        with compat.faking(recorder.mode):
            like = torch.empty((), device=GPU)
        fakes = [recorder.new_input(x.shape, None, like).requires_grad_() for x in tensors]
        spy = Interceptor(fakes, False, False)
        with recorder.recording(), patched(spy.hooks), spy:
            made = results_and_gradients(model, fakes, create_graph)
        program, _ = recorder.joint_graph.cut([recorder.value(y).number for y in made])
        graph = lower(program, {}, False).graph
    outputs = [node.meta["val"] for node in graph.graph.output_node().args[0]]
    assert [(y.shape, y.device) for y in outputs] == [(y.shape, GPU) for y in on_cpu]
    assert f"aten.{op}.default" in {step.op for step in program.steps}
