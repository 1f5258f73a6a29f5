"""A masked autoregressive flow whose activation works in place, and so needs a backward of its own."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradgauge.backends.base import Backend
from gradgauge.base.util import devices
from gradgauge.case import Case
from gradgauge.case.prepared import PreparedCase, prepare
from gradgauge.runner.timed_step import TimedStep
from gradgauge.scenarios.figure import Figure
from gradgauge.scenarios.inplace_softsign import activation


class MaskedLinear(nn.Linear):
    def __init__(self, before: Tensor, after: Tensor) -> None:
        """Each unit has a degree, and sees only the units before it whose degree is no higher."""
        super().__init__(len(before), len(after))
        self.mask = nn.Buffer((after[:, None] >= before).float())

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight * self.mask, self.bias)


class Flow(nn.Module):
    """Returns each sample's negative log-likelihood, up to a constant."""

    def __init__(self, features: int, width: int, depth: int, written_as: str) -> None:
        super().__init__()
        order = torch.arange(features)
        degrees = [order, *[torch.arange(width) % (features - 1)] * depth]
        hidden = [
            (MaskedLinear(before, after), activation(written_as)) for before, after in pairwise(degrees)
        ]
        self.net = nn.Sequential(
            *(layer for pair in hidden for layer in pair), MaskedLinear(degrees[-1], order.repeat(2) - 1)
        )

    def forward(self, samples: Tensor) -> Tensor:
        shift, log_scale = self.net(samples).chunk(2, dim=-1)
        noise = (samples - shift) * torch.exp(-log_scale)
        return (noise.square() / 2 + log_scale).sum(-1)


def case(samples: int, features: int, width: int, depth: int, written_as: str) -> Case:
    return Case(Flow(features, width, depth, written_as), (torch.randn(samples, features),), batch_dims=0)


def memory_saved(prepared: PreparedCase, backend: Backend) -> Iterator[Figure]:
    stock = prepared.original.copy().fn
    assert isinstance(stock, Flow)
    for index in range(1, len(stock.net), 2):
        stock.net[index] = nn.Softsign()
    prepared_cases = prepared, prepare(Case(stock, prepared.inputs.args))
    ours, theirs = (
        devices.peak_bytes(TimedStep.of(each, backend), prepared.device) for each in prepared_cases
    )
    sentence = (
        f"A step peaks at {ours / 2**20:.1f} MiB in place, and at {theirs / 2**20:.1f} MiB with nn.Softsign."
    )
    yield Figure("memory_saved", theirs - ours, "bytes", sentence)
