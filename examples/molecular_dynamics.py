"""Train a potential for argon, export it, and run molecular dynamics on the exported file. It needs ASE.

python examples/molecular_dynamics.py [FILE.pt2] [--steps 1000]
"""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.calculators.lj import LennardJones
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from torch import Tensor, nn

import gradgauge

CUTOFF = 6.0  # in angstrom; energies are in eV


class SchNet(nn.Module):
    """Gives the energy of a periodic cell, and its derivatives: the forces and the stress."""

    def __init__(self, width: int = 32, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(100, width)
        self.centres = nn.Buffer(torch.linspace(2.5, CUTOFF, 16))
        self.filters = nn.ModuleList(self._perceptron(16, width, width) for _ in range(layers))
        self.updates = nn.ModuleList(self._perceptron(width, width, width) for _ in range(layers))
        self.readout = self._perceptron(width, width, 1)

    @staticmethod
    def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))

    def forward(
        self, positions: Tensor, numbers: Tensor, edges: Tensor, shifts: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        positions, strain = positions.detach().requires_grad_(), torch.zeros_like(cell).requires_grad_()
        offsets = positions[edges[1]] - positions[edges[0]] + shifts @ cell
        distances = (offsets + offsets @ strain).norm(dim=-1, keepdim=True)
        envelope = torch.cos(distances * (math.pi / 2 / CUTOFF)).square()
        basis, features = torch.exp(-4 * (distances - self.centres).square()), self.embedding(numbers)
        for weigh, update in zip(self.filters, self.updates, strict=True):
            messages = features[edges[1]] * weigh(basis) * envelope
            features = features + update(torch.zeros_like(features).index_add(0, edges[0], messages))
        energy = self.readout(features).sum()
        slope, virial = torch.autograd.grad(energy, (positions, strain), create_graph=self.training)
        volume = (cell[0] * torch.linalg.cross(cell[1], cell[2])).sum().abs()
        return energy, -slope, virial / volume


def tensors_of(atoms: Atoms, cutoff: float = CUTOFF) -> tuple[Tensor, ...]:
    centres, neighbours, shifts = neighbor_list("ijS", atoms, cutoff)
    positions, shifts, cell = (torch.tensor(x).float() for x in (atoms.positions, shifts, atoms.cell.array))
    return positions, torch.tensor(atoms.numbers), torch.tensor(np.stack([centres, neighbours])), shifts, cell


def crystal(repeats: Sequence[int], rattle: float, seed: int) -> Atoms:
    atoms = bulk("Ar", "fcc", a=5.26, cubic=True).repeat(repeats)
    atoms.rattle(rattle, seed)
    return atoms


def trained(steps: int = 400) -> SchNet:
    torch.manual_seed(0)
    model, argon = SchNet(), LennardJones(sigma=3.4, epsilon=0.0104, rc=CUTOFF, smooth=True)
    cells = [crystal((2, 1 + seed % 2, 1), 0.05 + seed / 200, seed) for seed in range(40)]
    data = [(tensors_of(atoms), torch.tensor(argon.get_forces(atoms)).float()) for atoms in cells]
    potential, optimiser = gradgauge.compile(model), torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(steps):
        inputs, forces = data[step % len(data)]
        optimiser.zero_grad()
        (potential(*inputs)[1] - forces).square().mean().backward()
        optimiser.step()
    return model.eval()


class Learned(Calculator):
    implemented_properties = ("energy", "forces", "stress")

    def __init__(self, potential: Callable[..., Sequence[Tensor]], cutoff: float) -> None:
        super().__init__()
        self.potential, self.cutoff = potential, cutoff

    def calculate(self, atoms: Atoms, *args: Any) -> None:
        super().calculate(atoms, *args)
        results = (x.detach().double().numpy() for x in self.potential(*tensors_of(atoms, self.cutoff)))
        self.results = dict(zip(self.implemented_properties, results, strict=True))


def drift(calculator: Calculator, steps: int) -> float:
    """The furthest that the total energy strays from its start, in eV for each atom."""
    atoms, energies = crystal((2, 2, 2), 0.1, seed=100), []
    atoms.calc = calculator
    dynamics = VelocityVerlet(atoms, 10 * units.fs)
    dynamics.attach(lambda: energies.append(atoms.get_total_energy()))
    dynamics.run(steps)
    return float(np.abs(np.array(energies) - energies[0]).max()) / len(atoms)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", nargs="?", default="argon.pt2")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    model = trained()
    compiled = gradgauge.compile(model, engine="eager")  # only the export needs a build
    compiled(*tensors_of(crystal((2, 1, 1), 0.1, seed=0)))
    compiled.export(options.file, metadata={"cutoff": CUTOFF})

    package = torch._inductor.aoti_load_package(options.file)  # from here on, gradgauge is not needed
    cutoff = float(package.get_metadata()["cutoff"])
    for name, potential in (("eager", model), (options.file, package)):
        strayed = drift(Learned(potential, cutoff), options.steps)
        print(f"{name}: over {options.steps} steps, the energy drifts by {strayed:.3g} eV for each atom")


if __name__ == "__main__":
    main()
