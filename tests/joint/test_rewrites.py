"""Nested derivatives in Taylor mode give eager's values, with fewer matrix products."""

import random
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradgauge
from gradgauge.scenarios import pinn

ROWS = 7
ACTIVATIONS = {
    "tanh": torch.tanh,
    "sin": torch.sin,
    "silu": F.silu,
    "gelu": F.gelu,
    "softplus": F.softplus,
    "elu": F.elu,
    "sigmoid": torch.sigmoid,
    "swish": lambda x: x * x.sigmoid(),
    "gaussian": lambda x: (-x * x).exp(),
    "rational": lambda x: x / (1 + x**2),
    "cubed": lambda x: x.relu() ** 3 + x.cos(),
}


class Network(nn.Module):
    def __init__(self, inputs, outputs=1, activation=torch.tanh, fourier=False, residual=False, between=None):
        super().__init__()
        self.activation, self.residual, self.between = activation, residual, between or (lambda x: x)
        self.register_buffer("waves", torch.randn(inputs, 3) if fourier else None)
        self.first, self.middle = nn.Linear(inputs + 6 * fourier, 5), nn.Linear(5, 5)
        self.last = nn.Linear(5, outputs)
        self.double()

    def forward(self, x):
        if self.waves is not None:
            x = torch.cat([x, (x @ self.waves).sin(), (x @ self.waves).cos()], -1)
        hidden = self.between(self.activation(self.first(x)))
        return self.last(self.activation(self.middle(hidden)) + (hidden if self.residual else 0))


def by_sum(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def by_ones(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def in_one_tensor(slope, column):
    def spelling(network, x):
        x = x.detach().requires_grad_()
        u = network(x)
        return partial(column, u), lambda y, axis: column(slope(y, x), axis), partial(column, x)

    return spelling


def in_separate_tensors(network, x):
    axes = [column.detach().requires_grad_() for column in x.split(1, 1)]
    u = network(torch.cat(axes, 1))
    return lambda n: u[:, n : n + 1], lambda y, axis: by_ones(y, axes[axis]), axes.__getitem__


SPELLINGS = {
    "sums": in_one_tensor(by_sum, lambda x, n: x[:, n]),
    "ones": in_one_tensor(by_ones, lambda x, n: x[:, n : n + 1]),
    "unbound": in_one_tensor(by_sum, lambda x, n: x.unbind(-1)[n]),
    "separate": in_separate_tensors,
}
# Each takes u(output), d(y, axis) and x(axis), and has three axes and two outputs to choose from.
OPERATORS = {
    "laplacian": lambda u, d, x: sum(d(d(u(0), n), n) for n in range(3)) + u(0),
    "burgers": lambda u, d, x: d(u(0), 1) + u(0) * d(u(0), 0) - 0.1 * d(d(u(0), 0), 0),
    "beam": lambda u, d, x: d(d(d(d(u(0), 0), 0), 0), 0) + d(d(u(0), 1), 1),
    "mixed": lambda u, d, x: d(d(d(u(0), 0), 1), 0) * d(d(u(1), 2), 1),
    "flux": lambda u, d, x: sum(d((1 + u(0) ** 2 + x(n).sin()) * d(u(0), n), n) for n in range(2)),
    "system": lambda u, d, x: u(1) * d(u(0), 0) + d(d(u(0), 0), 0) - d(d(u(1), 0), 0),
}


def compared(loss, network, x, dynamic=False):
    """The compiled loss, after its values and gradients have matched eager's."""
    compiled = gradgauge.compile(loss, "eager", dynamic=dynamic, fullgraph=True)
    for points in x if isinstance(x, list) else [x]:
        both = [each(points) for each in (compiled, loss)]
        weights = list(network.parameters())
        gradients = [torch.autograd.grad(y.square().sum(), weights, allow_unused=True) for y in both]
        torch.testing.assert_close(*zip(both, gradients, strict=True), equal_nan=True, rtol=1e-8, atol=1e-10)
    return compiled


@pytest.mark.parametrize("seed", range(12))
def test_generated_networks_and_operators_agree_with_eager(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    activation = list(ACTIVATIONS.values())[seed % len(ACTIVATIONS)]
    network = Network(3, 2, activation, fourier=chance.random() < 0.4, residual=chance.random() < 0.5)
    operator, spelling = (
        list(OPERATORS.values())[seed % len(OPERATORS)],
        chance.choice(list(SPELLINGS.values())),
    )
    sizes = [torch.randn(rows, 3, dtype=torch.float64) for rows in (ROWS, ROWS + 2 * (seed < 3))]
    stats = compared(
        lambda x: operator(*spelling(network, x)), network, sizes, None if seed < 3 else False
    ).stats
    assert stats.rewrites and stats.traces == 1


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x


LEFT_ALONE = {
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "attention": lambda x: (x @ x.T).softmax(-1) @ x,
    "mean of the rows": lambda x: x - x.mean(0),
    "rolled rows": lambda x: x.roll(1, 0),
    "rows that meet by broadcasting": lambda x: (x[:, 0] * x[:, :1]).sum(1, keepdim=True) * x,
    "complex numbers": lambda x: ((x * 1j).exp() + x).abs(),
    "maximum of a row": lambda x: x * x.max(1, keepdim=True).values,
    "custom backward": Reversed.apply,
    "hook": hooked,
}


def laplacian_of(network):
    return lambda x: OPERATORS["laplacian"](*SPELLINGS["sums"](network, x))


@pytest.mark.parametrize("between", LEFT_ALONE)
def test_what_cannot_be_proved_is_left_alone(between):
    network = Network(3, between=LEFT_ALONE[between])
    assert not compared(laplacian_of(network), network, torch.randn(ROWS, 3).double()).stats.rewrites


def each(read):
    return lambda f, x: torch.vmap(lambda point: read(torch.func.hessian(f)(point)))(x)


def every(read):
    return lambda f, x: read(torch.vmap(torch.func.hessian(f))(x))


DIAGONALS = {
    "trace": each(torch.trace),
    "diag": each(lambda h: h.diag().cumsum(0)),
    "elements": each(lambda h: h[0, 0] - 2 * h[2][2]),
    "diagonal": every(lambda h: h.diagonal(dim1=-2, dim2=-1).sum(-1)),
    "einsum": every(lambda h: torch.einsum("bii->b", h)),
    "columns": every(lambda h: h[:, 1, 1] * h[..., 2, 2]),
    "an output of one element": lambda f, x: each(lambda h: h[0].trace())(lambda p: f(p)[None], x),
    "a second argument": lambda f, x: torch.vmap(
        lambda t, p: torch.func.hessian(lambda t, p: f(p * t), 1)(t, p).trace(), (0, 1)
    )(x[:, 0], x.T),
}
MORE_THAN_DIAGONALS = {
    "a mixed derivative": each(lambda h: h.trace() + h[0, 1]),
    "the next diagonal": every(lambda h: h.diagonal(1, -2, -1)),
    "a diagonal across the rows": every(lambda h: h[:3].diagonal()),
    "no rule": lambda f, x: each(torch.trace)(lambda p: f(p.softmax(0)), x),
    "what only forward mode follows": lambda f, x: each(torch.trace)(
        lambda p: f(p) * torch.no_grad()(f)(p), x
    ),
}


@pytest.mark.parametrize("name", DIAGONALS | MORE_THAN_DIAGONALS)
def test_only_the_diagonal_of_a_functional_hessian_is_computed(name):
    network, read = Network(3, activation=torch.sin), (DIAGONALS | MORE_THAN_DIAGONALS)[name]
    points = [torch.randn(ROWS + more, 3).double() for more in range(1 + (name == "trace"))]
    loss = partial(read, lambda point: network(point).sum())
    stats = compared(loss, network, points, None if name == "trace" else False).stats
    assert list(stats.rewrites) == ["a Hessian's diagonal"] * (name in DIAGONALS)


@pytest.mark.parametrize("writes", [False, True])
def test_a_frozen_networks_hessian_needs_no_gradient_and_may_be_written_to(writes):
    network, x = Network(3).requires_grad_(False), torch.randn(ROWS, 3).double()
    loss = partial(
        every(lambda h: [h.diagonal(0, 1, 2), writes and h.mul_(2)][0] + 1), lambda p: network(p).sum()
    )
    compiled = gradgauge.compile(loss, "eager", dynamic=False, fullgraph=True)
    torch.testing.assert_close(made := compiled(x), loss(x))
    assert not made.requires_grad and bool(compiled.stats.rewrites) != writes


def test_a_detached_factor_stays_constant():
    network = Network(3, between=lambda x: x * x.detach().cos())
    assert compared(laplacian_of(network), network, torch.randn(ROWS, 3).double()).stats.rewrites


@pytest.mark.parametrize("odd", [0.0, -1.0, -torch.inf, torch.nan])
def test_nan_and_infinity_lie_where_eager_has_them(odd):
    network = Network(3)
    loss = laplacian_of(lambda x: network(x.sqrt()))
    plain = torch.rand(ROWS, 3, dtype=torch.float64) + 0.1
    stats = compared(
        loss, network, [plain, plain.index_put((torch.tensor(2),) * 2, plain.new_tensor(odd))]
    ).stats
    assert stats.rewrites and "not finite" in stats.last_retrace


def test_a_gradient_that_is_written_to_keeps_its_columns():
    network = Network(3)

    def loss(x):
        x = x.detach().requires_grad_()
        slope = by_sum(network(x), x)
        bend = by_sum(slope[:, 0], x)
        column = bend[:, 0]
        bend.mul_(2)
        return column + by_sum(slope[:, 1], x)[:, 1]

    assert not compared(loss, network, torch.randn(ROWS, 3).double()).stats.rewrites


def test_one_seed_that_is_filled_again_for_each_output():
    network = Network(1, 3)

    def loss(x):
        x = x.detach().requires_grad_()
        u, seed, slopes = network(x), torch.zeros(ROWS, 3, dtype=x.dtype), []
        for output in range(3):
            seed.zero_()[:, output] = 1
            slopes.append(torch.autograd.grad(u, x, seed.clone(), create_graph=True)[0])
        return slopes[0] * slopes[1] - slopes[2]

    assert compared(loss, network, torch.randn(ROWS, 1).double()).stats.rewrites == {"Taylor mode": 1}


def products(case, **options):
    compiled = gradgauge.compile(case.fn, "eager", dynamic=False, **options)
    compiled(*case.args).backward()
    with torch.profiler.profile(with_flops=True) as profile:
        compiled(*case.args).backward()
    found = [event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    return len(found), sum(found)


def test_a_laplacians_products_do_not_grow_in_number_and_take_half_the_work():
    few, many = (products(pinn.case(16, 64, dimensions=dimensions)) for dimensions in (4, 12))
    assert few[0] == many[0]
    assert many[1] < 0.6 * products(pinn.case(16, 64, dimensions=12), rewrite=False)[1]


def test_a_fourth_derivative_takes_under_half_the_work():
    assert products(pinn.beam(16, 64, 2))[1] < 0.5 * products(pinn.beam(16, 64, 2), rewrite=False)[1]


def test_a_rewritten_trace_is_saved(tmp_path):
    network, x = Network(3).float().requires_grad_(False), torch.randn(ROWS, 3)
    compiled = gradgauge.compile(lambda x: laplacian_of(network)(x).detach(), "eager")
    expected = compiled(x)
    compiled.save(tmp_path / "model.joint")
    loaded = gradgauge.joint.load(tmp_path / "model.joint")
    assert compiled.stats.rewrites
    torch.testing.assert_close(loaded(x), expected)
    with pytest.raises(gradgauge.errors.UsageError, match="not finite"):
        loaded(x * torch.nan)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_an_exported_file_is_rewritten_and_gives_eagers_nan(suffix, tmp_path):
    network, x = Network(3).float().requires_grad_(False), torch.randn(ROWS, 3)
    compiled = gradgauge.compile(lambda x: laplacian_of(network)(x).detach(), "eager")
    compiled(x)
    with patch("torch.cond", wraps=torch.cond) as cond:
        compiled.export(file := tmp_path / f"laplacian{suffix}")
    if suffix == ".onnx":
        assert "If" in [node.op_type for node in pytest.importorskip("onnx").load(file).graph.node]
        session = pytest.importorskip("onnxruntime").InferenceSession(file)
        run = lambda x: session.run(None, {"x": x.numpy()})  # noqa: E731
    else:
        assert cond.called
        run = torch._inductor.aoti_load_package(str(file))
    x = torch.randn(ROWS + 3, 3)
    for given in (x, x.index_fill(0, torch.tensor([1]), torch.nan)):
        expected = laplacian_of(network)(given.clone()).detach()
        torch.testing.assert_close(torch.as_tensor(run(given)[0]), expected, equal_nan=True)
