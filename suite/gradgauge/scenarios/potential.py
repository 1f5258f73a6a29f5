"""A small message-passing potential, and molecules for it."""

import math

import torch
from torch import Tensor, nn

CUTOFF = 3.0
_ELEMENTS = 8
_BASIS = 16


class Message(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(_BASIS, width), nn.SiLU(), nn.Linear(width, width))
        self.update = nn.Sequential(nn.Linear(width, width), nn.SiLU())

    def forward(self, features: Tensor, basis: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        messages = features.index_select(0, senders) * self.filter(basis)
        return features + self.update(torch.zeros_like(features).index_add(0, receivers, messages) / 8)


class Potential(nn.Module):
    """Returns the energy and the forces, which are its gradient."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.cutoff = CUTOFF
        self.embedding = nn.Embedding(_ELEMENTS, width)
        self.centres = nn.Buffer(torch.linspace(0, CUTOFF, _BASIS))
        self.layers = nn.ModuleList(Message(width) for _ in range(layers))
        self.readout = nn.Linear(width, 1)

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_(True)
        senders, receivers = edges[0], edges[1]
        offsets = positions.index_select(0, senders) - positions.index_select(0, receivers)
        distances = offsets.square().sum(-1, keepdim=True).sqrt()
        envelope = torch.cos(distances * (math.pi / 2 / self.cutoff)).square()
        basis = torch.exp(-8 * (distances - self.centres).square()) * envelope
        features = self.embedding(elements)
        for layer in self.layers:
            features = layer(features, basis, senders, receivers)
        energy = self.readout(features).sum()
        slope = torch.autograd.grad([energy], [positions], create_graph=self.training, retain_graph=True)[0]
        assert slope is not None  # for TorchScript, to which it is optional
        return energy, -slope


def molecule(atoms: int) -> tuple[Tensor, Tensor, Tensor]:
    """Positions on a jittered lattice, elements, and the pairs within the cutoff."""
    side = math.ceil(atoms ** (1 / 3))
    sites = torch.stack(torch.unravel_index(torch.arange(atoms), (side, side, side)), dim=-1)
    positions = 1.4 * sites + 0.3 * torch.rand(atoms, 3)
    near = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False)
    return positions, torch.randint(_ELEMENTS, (atoms,)), near.nonzero().T.contiguous()
