"""The smallest error in one parameter's gradient that is caught in a bfloat16 transformer block."""

from functools import partial
from typing import Any

import torch
from torch import nn

import gradgauge

ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


def verdict(backend: Any, seed: int) -> str:
    torch.manual_seed(seed)
    block = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True).bfloat16()
    args = (torch.randn(4, 16, 64).bfloat16(),)
    return (
        gradgauge.check(block, args, backends=[backend], probes="first_order", isolate=False).cells[0].verdict
    )


def scaling(name: str, error: float, block: nn.Module) -> nn.Module:
    block.get_parameter(name).register_hook(lambda gradient: gradient * (1 + error))
    return block


if __name__ == "__main__":
    print("inductor, with no fault:", *(verdict("inductor", seed) for seed in range(3)))
    for name, _ in nn.TransformerEncoderLayer(4, 1).named_parameters():
        caught = (error for error in ERRORS if verdict(partial(scaling, name, error), 0) == "wrong")
        print(f"{name}: caught from {next(caught, float('inf')):.0%}", flush=True)
