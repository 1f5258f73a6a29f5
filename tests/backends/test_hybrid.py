import pytest
import torch
from torch import nn

import gradgauge

pytest.importorskip("onnxruntime")


def verdicts(model, backends, probes):
    results = gradgauge.check(model, (torch.randn(3, 4),), backends=backends, probes=probes, isolate=False)
    return [str(cell.verdict) for cell in results.cells if cell.backend != "eager"], results


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def test_a_frozen_trunk_passes_and_a_fully_trained_model_is_not_compiled():
    tuned = network()
    tuned[0].requires_grad_(False)
    assert verdicts(tuned, ["hybrid_onnxruntime"], ["first_order", "vmap_grad"])[0] == ["ok", "inconclusive"]
    assert verdicts(network(), ["hybrid_onnxruntime"], ["first_order"])[0] == ["not_compiled"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_tensorrt_cells_are_unavailable_without_a_gpu_and_say_why():
    found, results = verdicts(network(), ["tensorrt", "hybrid_tensorrt"], ["first_order"])
    assert found == ["unavailable", "unavailable"]
    assert all("GPU" in cell.detail for cell in results.cells if cell.backend != "eager")


@pytest.mark.cuda
def test_plain_torch_tensorrt_does_not_pass_on_a_trained_model():
    model = nn.Sequential(*network()[:2], *network()[:2], *network())
    results = gradgauge.check(
        model, (torch.randn(3, 4),), backends=["tensorrt"], probes=["first_order"], device="cuda"
    )
    (cell,) = results.cells
    assert cell.verdict in ("dropped", "not_compiled", "error")
