"""Real models under `gradgauge.compile`, each beside eager for 20 steps, with the number of traces.

    python benchmarks/claims/compiled_models.py [MODEL ...] [--engine inductor]

It needs mace-torch, torchani, torch_geometric, torchdiffeq and opacus, and leaves out a model whose library
is missing. Weights are random. It exits 1 if a model differs from eager, warns, or needs over three traces.
"""

import argparse
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from compiled_derivatives import MaceForces
from torch import Tensor, nn

from gradgauge.joint import compile

STEPS = 20
MOST_TRACES = 3
TOLERANCE = 1e-3
Wrap = Callable[[Any], Any]


def cluster(atoms: int, spacing: float = 1.5) -> Tensor:
    grid = torch.cartesian_prod(*[torch.arange(3.0)] * 3) * spacing
    return grid[torch.randperm(len(grid))[:atoms]] + 0.2 * torch.randn(atoms, 3)


def neighbours(positions: Tensor, cutoff: float, batch: Tensor | None = None) -> Tensor:
    near = (positions[:, None] - positions).norm(dim=-1) < cutoff
    near &= ~torch.eye(len(positions), dtype=torch.bool)
    return (near if batch is None else near & (batch[:, None] == batch)).nonzero().T.contiguous()


def trained(loss: Tensor, optimiser: torch.optim.Optimizer) -> list[Tensor]:
    """One step, and the loss and gradient that it used."""
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    weights = [p for group in optimiser.param_groups for p in group["params"]]
    return [loss, torch.cat([p.grad.flatten() for p in weights if p.grad is not None])]


def lammps_mace(wrap: Wrap) -> Iterator[list[Tensor]]:
    """MACE's own LAMMPS interface differentiates the compiled model's energy in two of its other results."""
    model = MaceForces().mace
    from mace.calculators import LAMMPS_MACE

    interface, positions, elements = LAMMPS_MACE(wrap(model)), cluster(12), torch.randint(3, (12,))
    for _ in range(STEPS):
        edges = neighbours(positions, 3.0)
        data = {
            "positions": positions.clone(),
            "node_attrs": torch.eye(3)[elements],
            "edge_index": edges,
            "shifts": torch.zeros(edges.shape[1], 3),
            "unit_shifts": torch.zeros(edges.shape[1], 3),
            "cell": 20 * torch.eye(3),
            "batch": torch.zeros(12, dtype=torch.long),
            "ptr": torch.tensor([0, 12]),
        }
        result = interface(data, torch.ones(12), compute_virials=True)
        yield [result[name] for name in ("total_energy_local", "forces", "virials")]
        positions = positions + 0.05 * torch.randn(12, 3)


def torchani(wrap: Wrap) -> Iterator[list[Tensor]]:
    """Training on forces. The neighbour list is TorchANI's own, inside the compiled call."""
    from torchani.arch import simple_ani

    model = simple_ani(("H", "C", "O"), "wb97x-631gd", self_energies="zero").requires_grad_()
    optimiser, potential = torch.optim.SGD(model.parameters(), 1e-3), wrap(model)
    for step in range(STEPS):
        molecules, atoms = 4 + step % 3, 8 + step % 5
        species = torch.tensor([1, 6, 8])[torch.randint(3, (molecules, atoms))]
        positions = torch.stack([cluster(atoms) for _ in range(molecules)]).requires_grad_()
        energies = potential((species, positions)).energies
        (forces,) = torch.autograd.grad(energies.sum(), positions, create_graph=True)
        yield trained(energies.square().mean() + forces.square().mean(), optimiser)


def pyg_schnet(wrap: Wrap) -> Iterator[list[Tensor]]:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import SchNet

    def graph(positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        """In place of the default, which needs a compiled extension."""
        edges = neighbours(positions, 3.0, batch)
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=-1)

    model = SchNet(16, 16, 2, 8, cutoff=3.0, interaction_graph=graph)
    optimiser, potential = torch.optim.SGD(model.parameters(), 1e-4), wrap(model)
    for step in range(STEPS):
        sizes = torch.randint(5, 12, (2 + step % 7,)).tolist()
        data = Batch.from_data_list([Data(z=torch.randint(1, 9, (n,)), pos=cluster(n)) for n in sizes])
        yield trained(potential(data.z, data.pos, data.batch).square().mean(), optimiser)


class Hamiltonian(nn.Sequential):
    def forward(self, time: Tensor, state: Tensor) -> Tensor:
        state = state if state.requires_grad else state.detach().requires_grad_()
        (slope,) = torch.autograd.grad(super().forward(state).sum(), state, create_graph=True)
        return torch.stack([slope[:, 1], -slope[:, 0]], dim=1)


def hamiltonian(wrap: Wrap) -> Iterator[list[Tensor]]:
    from torchdiffeq import odeint

    model = Hamiltonian(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    optimiser, field = torch.optim.SGD(model.parameters(), 1e-2), wrap(model)
    for _ in range(STEPS):
        path = odeint(field, torch.randn(8, 2), torch.linspace(0, 1, 4), method="rk4")
        yield trained(path.square().mean(), optimiser)


def wgan_gp(wrap: Wrap) -> Iterator[list[Tensor]]:
    """The critic runs three times before one backward, and its power iteration writes on each."""
    layers = [nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(144, 1)]
    nn.utils.spectral_norm(layers[0])
    nn.utils.parametrizations.spectral_norm(layers[3])
    model, generator = nn.Sequential(*layers), nn.Sequential(nn.Linear(4, 64), nn.Unflatten(1, (1, 8, 8)))
    critic, optimisers = wrap(model), [torch.optim.SGD(net.parameters(), 1e-3) for net in (model, generator)]
    for _ in range(STEPS):
        real, fake = torch.randn(6, 1, 8, 8), generator(torch.randn(6, 4))
        mixed = real.lerp(fake.detach(), torch.rand(6, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        yield trained(critic(fake.detach()).mean() - critic(real).mean() + 10 * penalty, optimisers[0])
        yield trained(-critic(fake).mean(), optimisers[1])


def opacus(wrap: Wrap) -> Iterator[list[Tensor]]:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 2)))
    plain = torch.optim.SGD(model.parameters(), 1e-2)
    optimiser = DPOptimizer(plain, noise_multiplier=0.1, max_grad_norm=1.0, expected_batch_size=8)
    private = wrap(model)
    for step in range(STEPS):
        seen = trained(private(torch.randn(6 + step % 4, 4)).square().mean(), optimiser)
        yield [*seen, *(p.grad_sample for p in model.parameters())]
        optimiser.zero_grad()


MODELS = {
    "lammps-mace": (lammps_mace, "mace"),
    "torchani": (torchani, "torchani"),
    "pyg-schnet": (pyg_schnet, "torch_geometric"),
    "hamiltonian": (hamiltonian, "torchdiffeq"),
    "wgan-gp": (wgan_gp, "torch"),
    "opacus": (opacus, "opacus"),
}


def history(run: Callable[[Wrap], Iterator[list[Tensor]]], wrap: Wrap) -> list[Tensor]:
    torch.manual_seed(0)
    return [tensor.detach().clone() for step in run(wrap) for tensor in step]


def agrees(name: str, engine: str) -> bool:
    compiled = []

    def wrap(model: Any) -> Any:
        compiled.append(compile(model, engine))
        return compiled[-1]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, seen = (history(MODELS[name][0], way) for way in (lambda model: model, wrap))
    ours = [str(warning.message) for warning in caught if "gradgauge" in str(warning.message)]
    errors = [(mine - theirs).norm() / theirs.norm() for mine, theirs in zip(seen, expected, strict=True)]
    error, stats = float(torch.stack(errors).max()), compiled[0].stats
    print(f"{name:<13}largest relative error {error:.1e}, {stats.traces} traces, {stats.forward_runs} runs")
    for note in filter(None, (stats.last_retrace and f"last retrace: {stats.last_retrace}", *ours)):
        print(f"{'':<13}{note}")
    return error < TOLERANCE and stats.traces <= MOST_TRACES and not (ours or stats.eager_runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--engine", default="eager")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    torch.set_num_threads(1)
    passed = True
    for name in options.models or MODELS:
        if importlib.util.find_spec(MODELS[name][1]):
            passed &= agrees(name, options.engine)
        else:
            print(f"{name:<13}not run, because {MODELS[name][1]} is not installed")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
