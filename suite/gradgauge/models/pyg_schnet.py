"""Training PyTorch Geometric's SchNet on forces."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.scenarios.force_training import loss
from gradgauge.scenarios.potential import CUTOFF, molecule


def neighbours(positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    """In place of the library's default, which needs a compiled extension."""
    near = (positions.detach()[:, None] - positions.detach()).norm(dim=-1) < CUTOFF
    others = ~torch.eye(len(positions), dtype=torch.bool, device=positions.device)
    edges = (near & others & (batch[:, None] == batch)).nonzero().T
    return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)


class Forces(nn.Module):
    def __init__(self, width: int, layers: int, basis: int) -> None:
        super().__init__()
        with importing("torch_geometric"):
            from torch_geometric.nn import SchNet

        self.schnet = SchNet(width, width, layers, basis, cutoff=CUTOFF, interaction_graph=neighbours)

    def forward(self, elements: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        energy = self.schnet(elements, positions).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


def case(atoms: int = 48, width: int = 32, layers: int = 2, basis: int = 16) -> Case:
    positions, elements, _ = molecule(atoms)
    return Case(Forces(width, layers, basis), (elements + 1, positions), loss=loss)
