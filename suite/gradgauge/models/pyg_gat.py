"""A message-passing network with attention over each node's edges, from PyTorch Geometric."""

import torch

from gradgauge.case import Case
from gradgauge.models import importing


def case(nodes: int = 256, features: int = 16, width: int = 64, classes: int = 4) -> Case:
    with importing("torch_geometric"):
        from torch_geometric.nn import GAT

    model = GAT(features, width, num_layers=2, out_channels=classes, heads=4, add_self_loops=False)
    return Case(model, (torch.randn(nodes, features), torch.randint(nodes, (2, 8 * nodes))))
