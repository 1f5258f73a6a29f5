"""Per-sample gradients by the hooks of Opacus, of the classifier that `per_sample_vmap` also has."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.models.per_sample_vmap import batch, classifier


class PerSample(nn.Module):
    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        with importing("opacus"):
            from opacus import GradSampleModule

        self.net = GradSampleModule(classifier(features, width), loss_reduction="sum")

    def forward(self, features: Tensor, labels: Tensor) -> list[Tensor]:
        weights = list(self.net.parameters())
        torch.autograd.grad(nn.functional.cross_entropy(self.net(features), labels, reduction="sum"), weights)
        gradients = [weight.grad_sample for weight in weights]
        self.net.set_grad_sample_to_none()
        return gradients


def case(samples: int = 64, features: int = 32, width: int = 128) -> Case:
    return Case(PerSample(features, width), batch(samples, features))
