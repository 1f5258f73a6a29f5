"""MAML: the loss after two inner steps of higher's differentiable SGD, differentiated through them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.scenarios.pinn import tanh_network


class Adapted(nn.Module):
    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.net = tanh_network(widths)
        self.outputs = widths[-1]

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        from higher import innerloop_ctx

        with innerloop_ctx(self.net, torch.optim.SGD(self.parameters(), 0.1), None, False) as (net, inner):
            for _ in range(2):
                inner.step(mse_loss(net(support), support[:, : self.outputs].sin()))
            return mse_loss(net(query), query[:, : self.outputs].sin())


def case(samples: int = 32, widths: Sequence[int] = (1, 40, 40, 1)) -> Case:
    with importing("higher"):
        import higher  # noqa: F401

    return Case(Adapted(widths), (torch.randn(samples, widths[0]), torch.randn(samples, widths[0])))
