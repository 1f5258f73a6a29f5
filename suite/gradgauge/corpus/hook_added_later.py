"""A hook put on a submodule after the first compiled call never runs."""

import torch


def case() -> tuple:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    return model, (torch.randn(4, 3),)
