"""A result that is also copied into a buffer comes back as that buffer, for the next call to rewrite."""

import torch
from torch import Tensor


class Memory(torch.nn.Module):
    slots: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor([0.5, 1.0, -1.5]))
        self.register_buffer("slots", torch.zeros(4, 3))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slots = torch.slice_scatter(self.slots, x.mean(0, keepdim=True), 0, 0, 1)
        self.slots.copy_(slots)
        return x * self.gain, slots


def case() -> tuple:
    torch.manual_seed(0)
    return Memory(), (torch.randn(4, 3),)
