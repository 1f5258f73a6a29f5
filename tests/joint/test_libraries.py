"""The manual's table of where the line goes. Each library must give eager's result, from a compiled graph."""

import copy

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.scenarios.pinn import tanh_network

COMPILE = {"engine": "eager", "fullgraph": True}


def beside_eager(model, compiled_at, run):
    """`compiled_at` puts the line into a copy of the model, and returns that copy and what it compiled."""
    torch.manual_seed(1)
    expected = run(copy.deepcopy(model))
    model, compiled = compiled_at(model)
    torch.manual_seed(1)
    torch.testing.assert_close(run(model), expected)
    assert compiled.stats.forward_runs > 1 and compiled.stats.traces <= 3 and not compiled.stats.eager_runs


def whole(model):
    return (compiled := gradgauge.compile(model, **COMPILE)), compiled


def part(name):
    def compiled_at(model):
        setattr(model, name, gradgauge.compile(getattr(model, name), **COMPILE))
        return model, getattr(model, name)

    return compiled_at


def gradients(loss, model):
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()]


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = tanh_network([3, 8, 1]).double()

    def forward(self, positions):
        positions = positions.detach().requires_grad_()
        energy = self.pair((positions[:, None] - positions).square()).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=self.training)[0]


def test_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Potential()

        def training_step(self, positions):
            self.log("loss", loss := self.net(positions)[1].square().mean(), batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def fit(module):
        lightning.Trainer(max_epochs=2, barebones=True, accelerator="cpu").fit(module, molecules)
        return module.state_dict()

    molecules = torch.utils.data.DataLoader([torch.randn(5 + n, 3).double() for n in range(6)], None)
    with pytest.warns():  # of a logger that `barebones` has turned off
        beside_eager(Module(), part("net"), fit)


def test_an_ase_calculator():
    from ase import build, optimize
    from ase.calculators.calculator import Calculator

    def relax(model):
        class Ours(Calculator):
            implemented_properties = ("energy", "forces")

            def calculate(self, atoms, *arguments):
                super().calculate(atoms, *arguments)
                energy, forces = model(torch.tensor(atoms.positions))
                self.results = {"energy": energy.item(), "forces": forces.numpy()}

        atoms = build.molecule("CH4", calculator=Ours())
        optimize.BFGS(atoms, logfile=None).run(fmax=0, steps=10)
        return atoms.positions

    beside_eager(Potential().eval(), whole, relax)


class Field(nn.Module):
    noise_type, sde_type = "diagonal", "stratonovich"

    def __init__(self):
        super().__init__()
        self.drift, self.diffusion = (tanh_network([2, 8, 2]).double() for _ in range(2))

    def forward(self, t, y):
        return self.drift(y) * t.cos()

    f = forward

    def g(self, t, y):
        return self.diffusion(y)


@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
def test_an_adaptive_ode_solver(solver):
    import torchdiffeq

    def solve(field):
        start, times = torch.randn(5, 2).double(), torch.linspace(0, 1, 3).double()
        return gradients(getattr(torchdiffeq, solver)(field, start, times).square().sum(), field)

    beside_eager(Field(), whole, solve)


@pytest.mark.parametrize("solver", ["sdeint", "sdeint_adjoint"])
def test_an_sde_solver(solver):
    import torchsde

    def solve(field):
        start, times = torch.randn(5, 2).double(), torch.linspace(0, 1, 3).double()
        noise = torchsde.BrownianInterval(0, 1, start.shape, start.dtype, entropy=0)
        return gradients(getattr(torchsde, solver)(field, start, times, noise, dt=0.1).square().sum(), field)

    beside_eager(Field(), part("f"), solve)


def test_a_gaussian_process():
    import gpytorch

    class Process(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.features, self.kernel = tanh_network([3, 8, 2]), gpytorch.kernels.RBFKernel()

        def forward(self, x):
            features = self.features(x)
            return gpytorch.distributions.MultivariateNormal(
                features.new_zeros(len(x)), self.kernel(features)
            )

    def fit_and_predict(process):
        likelihood = gpytorch.ExactMarginalLogLikelihood(process.likelihood, process)
        return gradients(-likelihood(process(x), y), process), process.eval()(x[:6] + 1).mean

    x, y = torch.randn(20, 3).double(), torch.randn(20).double()
    beside_eager(Process().double(), part("features"), fit_and_predict)
