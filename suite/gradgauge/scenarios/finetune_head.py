"""A trained head on a frozen trunk of ResNet-18's size."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case

_WIDTHS = (64, 64, 128, 128, 256, 256, 512, 512)


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _normalised_conv(inputs, outputs, 3, stride)
        self.second = _normalised_conv(outputs, outputs, 3, 1)
        self.shortcut = _normalised_conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        return (self.shortcut(features) + self.second(self.first(features).relu())).relu()


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stem = _normalised_conv(3, _WIDTHS[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        blocks = map(ResidualBlock, (_WIDTHS[0], *_WIDTHS), _WIDTHS)
        self.trunk = nn.Sequential(*stem, *blocks).eval().requires_grad_(False)
        self.head = nn.Sequential(
            nn.LayerNorm(_WIDTHS[-1]), nn.Linear(_WIDTHS[-1], 128), nn.GELU(), nn.Linear(128, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.trunk(images).mean((2, 3)))


def case(images: int, pixels: int) -> Case:
    return Case(Classifier(), (torch.randn(images, 3, pixels, pixels),), batch_dims=0)
