"""Per-sample gradients by `torch.func`, of the classifier that `per_sample_opacus` also has."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case


def classifier(features: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 10))


def batch(samples: int, features: int) -> tuple[Tensor, Tensor]:
    return torch.randn(samples, features), torch.randint(10, (samples,))


class PerSample(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.net = classifier(features, width)

    def forward(self, features: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(weights: dict[str, Tensor], sample: Tensor, label: Tensor) -> Tensor:
            return nn.functional.cross_entropy(torch.func.functional_call(self.net, weights, sample), label)

        weights = {name: weight.detach() for name, weight in self.net.named_parameters()}
        return list(torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, features, labels).values())


def case(samples: int = 64, features: int = 32, width: int = 128) -> Case:
    return Case(PerSample(features, width), batch(samples, features))
