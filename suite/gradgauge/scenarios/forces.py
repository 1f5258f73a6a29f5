"""Forces at inference: the forward takes `autograd.grad` of its own energy."""

from torch import Tensor, nn

from gradgauge.case import Case
from gradgauge.scenarios.potential import Potential, molecule


def case(atoms: int, width: int, layers: int, frozen: bool = False) -> Case:
    """Unless the weights are frozen, as for deployment, the energy has a backward of its own."""
    model = Potential(width, layers).eval().requires_grad_(not frozen)
    return Case(model, molecule(atoms), more_inputs=[molecule(atoms + 5), molecule(atoms // 2)])


class Calculator(nn.Module):
    """What molecular dynamics calls: its results are plain values."""

    def __init__(self, potential: nn.Module) -> None:
        super().__init__()
        self.potential = potential

    def forward(self, positions: Tensor, elements: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        energy, forces = self.potential(positions, elements, edges)
        return energy.detach(), forces


def calculator(atoms: int, width: int, layers: int) -> Case:
    model = Calculator(Potential(width, layers)).eval().requires_grad_(False)
    return Case(model, molecule(atoms), more_inputs=[molecule(atoms + 5), molecule(atoms // 2)])
