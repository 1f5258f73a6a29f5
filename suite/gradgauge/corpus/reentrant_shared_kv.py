"""Keys that leave a reentrant checkpoint through a dict get no gradient from the next layer."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, shares: bool) -> None:
        super().__init__()
        self.keys = nn.ModuleList(nn.Linear(8, 8) for _ in range(1 if shares else 2))

    def layer(self, h: Tensor, number: int, shared: dict) -> Tensor:
        if number < len(self.keys):
            shared["kv"] = self.keys[number](h)
        return h + nn.functional.scaled_dot_product_attention(h, shared["kv"], shared["kv"])

    def forward(self, h: Tensor) -> Tensor:
        shared: dict = {}
        for number in range(2):
            h = checkpoint(self.layer, h, number, shared, use_reentrant=True)
        return h


def case(shares: bool = True) -> tuple:
    torch.manual_seed(0)
    return Net(shares), (torch.randn(2, 5, 8, requires_grad=True),)
