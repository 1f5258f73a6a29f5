"""Forces at inference: the forward takes `autograd.grad` of its own energy."""

from gradgauge.case import Case
from gradgauge.scenarios.potential import Potential, molecule


def case(atoms: int, width: int, layers: int) -> Case:
    model = Potential(width, layers).eval().requires_grad_(False)
    return Case(model, molecule(atoms), more_inputs=[molecule(atoms + 5), molecule(atoms // 2)])
