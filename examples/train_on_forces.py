"""Train a potential on energies and forces, compiled and in eager, and compare the loss curves.

    python examples/train_on_forces.py [--engine eager] [--steps 200]

Every step has another molecule, of 8 to 40 atoms. The model is traced and built once.
"""

import argparse
import copy
import sys
import time

import torch
from torch import Tensor, nn

import gradgauge
from gradgauge.scenarios.potential import Potential, molecule

Sample = tuple[tuple[Tensor, Tensor, Tensor], Tensor, Tensor]


def morse_sample(atoms: int) -> Sample:
    """A molecule, with its energy and forces under a Morse pair potential."""
    positions, elements, edges = molecule(atoms)
    moved = positions.clone().requires_grad_()
    distances = (moved[edges[0]] - moved[edges[1]]).norm(dim=-1)
    energy = 0.05 * ((1 - torch.exp(1.5 - distances)).square() - 1).sum()
    (slope,) = torch.autograd.grad(energy, moved)
    return (positions, elements, edges), energy.detach(), -slope


def train(model: nn.Module, samples: list[Sample]) -> tuple[Tensor, float]:
    """The loss of each step, and the median seconds that one took."""
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
    losses, seconds = [], []
    for inputs, true_energy, true_forces in samples:
        started = time.perf_counter()
        optimiser.zero_grad()
        energy, forces = model(*inputs)
        loss = ((energy - true_energy) / len(forces)).square() + (forces - true_forces).square().mean()
        loss.backward()
        optimiser.step()
        seconds.append(time.perf_counter() - started)
        losses.append(loss.item())
    return torch.tensor(losses), float(torch.tensor(seconds).median())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    samples = [morse_sample(atoms) for atoms in torch.randint(8, 41, (options.steps,)).tolist()]
    model = Potential(width=32, layers=2)
    compiled = gradgauge.compile(copy.deepcopy(model), engine=options.engine)

    expected, eager_seconds = train(model, samples)
    losses, seconds = train(compiled, samples)

    print("step     eager  compiled")
    for step in sorted({*range(0, options.steps, 20), options.steps - 1}):
        print(f"{step + 1:4}  {expected[step]:8.5f}  {losses[step]:8.5f}")
    gap = float(((losses - expected) / expected).abs().max())
    sizes = len({len(forces) for _, _, forces in samples})
    print(f"Largest relative gap between the curves: {gap:.1e}")
    print(f"{sizes} sizes of molecule, {compiled.stats.traces} trace")
    print(f"A step takes {seconds * 1e3:.1f} ms; in eager, {eager_seconds * 1e3:.1f} ms")
    return 0 if gap < 1e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
