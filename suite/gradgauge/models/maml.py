"""MAML: the loss after two inner steps of higher's differentiable SGD, differentiated through them."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from gradgauge.case import Case
from gradgauge.models import importing


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))

    def forward(self, support: Tensor, query: Tensor) -> Tensor:
        from higher import innerloop_ctx

        with innerloop_ctx(self.net, torch.optim.SGD(self.parameters(), 0.1), None, False) as (net, inner):
            for _ in range(2):
                inner.step(mse_loss(net(support), support.sin()))
            return mse_loss(net(query), query.sin())


def case() -> Case:
    with importing("higher"):
        import higher  # noqa: F401

    return Case(Adapted(), (torch.randn(32, 1), torch.randn(32, 1)))
