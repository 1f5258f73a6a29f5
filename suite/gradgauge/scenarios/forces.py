"""Forces at inference: the forward takes `autograd.grad` of its own energy."""

from gradgauge.case import Case
from gradgauge.scenarios.potential import Potential, molecule


def case(atoms: int, width: int, layers: int, frozen: bool = False) -> Case:
    """Unless the weights are frozen, as for deployment, the energy has a backward of its own."""
    model = Potential(width, layers).eval().requires_grad_(not frozen)
    return Case(model, molecule(atoms), more_inputs=[molecule(atoms + 5), molecule(atoms // 2)])
