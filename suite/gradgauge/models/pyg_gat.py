"""A message-passing network with attention over each node's edges, from PyTorch Geometric."""

import torch

from gradgauge.case import Case
from gradgauge.models import importing


def case() -> Case:
    with importing("torch_geometric"):
        from torch_geometric.nn import GAT

    model = GAT(16, 64, num_layers=2, out_channels=4, heads=4, add_self_loops=False)
    return Case(model, (torch.randn(256, 16), torch.randint(256, (2, 2048))))
