"""Training a TorchANI potential on forces. It finds its own neighbours inside the call."""

import torch
from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.models import importing
from gradgauge.scenarios.force_training import loss
from gradgauge.scenarios.potential import molecule


class Forces(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # TorchANI pins torch. Naming this one makes pip choose a TorchANI that suits it.
        with importing("torchani", f"torchani torch=={torch.__version__.partition('+')[0]}"):
            from torchani.arch import simple_ani

        self.ani = simple_ani(("H", "C"), "wb97x-631gd", self_energies="zero").requires_grad_()

    def forward(self, species: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        energy = self.ani((species, positions)).energies.sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


def case(atoms: int = 16) -> Case:
    positions, elements, _ = molecule(atoms)
    return Case(Forces(), (torch.tensor([1, 6])[elements % 2][None], positions[None]), loss=loss)
