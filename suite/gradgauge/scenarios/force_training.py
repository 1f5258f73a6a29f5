"""Training on forces: the loss holds a gradient, so its own gradient is a second derivative."""

from torch import Tensor

from gradgauge.case import Case
from gradgauge.scenarios.potential import Potential, molecule


def loss(result: tuple[Tensor, Tensor]) -> Tensor:
    """Fits a relaxed structure, on which no force acts."""
    energy, forces = result
    return 0.01 * (energy / len(forces)).square() + forces.square().mean()


def case(atoms: int, width: int, layers: int) -> Case:
    others = [molecule(atoms + 5), molecule(atoms // 2)]
    return Case(Potential(width, layers), molecule(atoms), more_inputs=others, loss=loss)
