"""Per-sample gradients by `torch.func`, of the classifier that `per_sample_opacus` also has."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case


def classifier() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 10))


def samples() -> tuple[Tensor, Tensor]:
    return torch.randn(64, 32), torch.randint(10, (64,))


class PerSample(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = classifier()

    def forward(self, features: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(weights: dict[str, Tensor], sample: Tensor, label: Tensor) -> Tensor:
            return nn.functional.cross_entropy(torch.func.functional_call(self.net, weights, sample), label)

        weights = {name: weight.detach() for name, weight in self.net.named_parameters()}
        return list(torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, features, labels).values())


def case() -> Case:
    return Case(PerSample(), samples())
