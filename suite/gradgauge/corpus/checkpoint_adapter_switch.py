"""A checkpoint recomputes with the adapter that is active then, and not with its forward's."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class TwoViews(nn.Module):
    def __init__(self, checkpoints: bool) -> None:
        super().__init__()
        self.adapters = nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)])
        self.active, self.checkpoints = 0, checkpoints

    def layer(self, x: Tensor) -> Tensor:
        return self.adapters[self.active](x).tanh()

    def forward(self, *views: Tensor) -> Tensor:
        features = []
        for self.active, x in enumerate(views):
            features.append(
                checkpoint(self.layer, x, use_reentrant=False) if self.checkpoints else self.layer(x)
            )
        return torch.cat(features, -1)


def case(checkpoints: bool = True) -> tuple:
    torch.manual_seed(0)
    return TwoViews(checkpoints), (torch.randn(4, 6), torch.randn(4, 6))
