"""Inductor's backward of adaptive max pooling reaches the wrong voxels of a channels-last volume."""

import torch


def case() -> tuple:
    torch.manual_seed(0)
    return torch.nn.AdaptiveMaxPool3d(2), (torch.randn(2, 3, 4, 4, 4, requires_grad=True),)
