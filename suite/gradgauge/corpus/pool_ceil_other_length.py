"""Where the last pooling window overhangs, Inductor's backward divides by the whole kernel."""

import torch


def case() -> tuple:
    torch.manual_seed(0)
    return torch.nn.AvgPool1d(3, stride=2, ceil_mode=True), (torch.randn(4, 2, 7, requires_grad=True),)
