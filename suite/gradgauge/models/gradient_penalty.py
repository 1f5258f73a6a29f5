"""The loss of a WGAN-GP critic, a convolutional net under PyTorch's spectral normalisation."""

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from gradgauge.case import Case


class CriticLoss(nn.Module):
    def __init__(self, width: int, pixels: int) -> None:
        super().__init__()
        first, second = (
            spectral_norm(nn.Conv2d(3, width, 4, 2)),
            spectral_norm(nn.Conv2d(width, 2 * width, 3, 2)),
        )
        last = nn.Linear(2 * width * (pixels // 4 - 1) ** 2, 1)
        self.critic = nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Flatten(), last)

    def forward(self, real: Tensor, fake: Tensor, mix: Tensor) -> Tensor:
        between = real.lerp(fake, mix).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        on_real, on_fake = self.critic(torch.cat([real, fake])).chunk(2)
        return on_fake.mean() - on_real.mean() + 10 * (slope.flatten(1).norm(dim=1) - 1).square().mean()


def case(samples: int = 16, width: int = 16, pixels: int = 16) -> Case:
    real, fake = torch.randn(2, samples, 3, pixels, pixels)
    return Case(CriticLoss(width, pixels), (real.clone(), fake.clone(), torch.rand(samples, 1, 1, 1)))
