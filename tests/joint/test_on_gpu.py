"""Layers for which CUDA has kernels of its own, through `gradgauge.compile` and the judge."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgauge


class Flattening(nn.LSTM):
    def forward(self, x):
        self.flatten_parameters()
        return super().forward(x)


def sample(x, grid):
    return F.grid_sample(x, grid, align_corners=True)


def attend(query, key, value, bias):
    return F.scaled_dot_product_attention(query, key, value, bias.detach())


LAYERS = {
    "gru_cell": (lambda: nn.GRUCell(3, 4), [(2, 3)]),
    "lstm_cell": (lambda: nn.LSTMCell(3, 4), [(2, 3)]),
    "flatten_parameters": (lambda: Flattening(3, 4), [(2, 5, 3)]),
    "grid_sample": (lambda: sample, [(2, 3, 4, 5), (2, 6, 7, 2)]),
    "batch_norm": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), [(4, 3, 6, 6)]),
    "masked_attention": (lambda: attend, [(2, 2, 5, 8)] * 3 + [(2, 2, 5, 5)]),
}


@pytest.mark.cuda
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_right_with_cudas_kernels(name):
    make, shapes = LAYERS[name]
    args = tuple(torch.randn(shape, requires_grad=True) for shape in shapes)
    (cell,) = gradgauge.check(make(), args, backends="joint_eager", probes="first_order", device="cuda").cells
    assert cell.verdict == "ok", cell.detail
