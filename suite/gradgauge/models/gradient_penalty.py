"""The loss of a WGAN-GP critic, a convolutional net under PyTorch's spectral normalisation."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gradgauge.case import Case


class CriticLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        first, second = spectral_norm(nn.Conv2d(3, 16, 4, 2)), spectral_norm(nn.Conv2d(16, 32, 3, 2))
        self.critic = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Flatten(), nn.Linear(288, 1))

    def forward(self, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
        between = real.lerp(fake, mix).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        on_real, on_fake = self.critic(torch.cat([real, fake])).chunk(2)
        return on_fake.mean() - on_real.mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()


def case() -> Case:
    real, fake = torch.randn(2, 16, 3, 16, 16)
    return Case(CriticLoss(), (real.clone(), fake.clone(), torch.rand(16, 1, 1, 1)))
