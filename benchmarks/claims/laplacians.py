"""A training step on a Laplacian in ten dimensions, against libraries for which it must be rewritten.

    pip install folx jet-for-pytorch
    taskset -c 0 python benchmarks/claims/laplacians.py

JAX uses every core that it may, so `taskset` gives both sides one. Each rival's gradient must be eager's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import folx
import jax
import jax.numpy as jnp
import jet
import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import gradgauge
from gradgauge.runner.timing import race, timed
from gradgauge.scenarios.pinn import Helmholtz

Step = Callable[[], Sequence[Any]]


def gradients(model: nn.Module, loss: Callable[[Tensor], Tensor], points: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(loss(points), list(model.parameters()))


def with_jet(model: Helmholtz, points: Tensor) -> Step:
    taylor, directions = jet.jet(model.field, (points[0],), collapsed=True), torch.eye(points.shape[1])

    def loss(points: Tensor) -> Tensor:
        u, _, laplacian = torch.vmap(lambda x: taylor((x, directions, directions[0] * 0)))(points)
        return ((laplacian + u)[:, 0] - points[:, 0].sin() * points[:, 1].cos()).square().mean()

    graph = make_fx(loss)(points)
    jet.common_subexpression_elimination(graph.graph)
    graph.recompile()
    return partial(gradients, model, torch.compile(graph, fullgraph=True), points)


def with_folx(model: Helmholtz, points: Tensor) -> Step:
    def field(weights: Sequence[Any], x: Any) -> Any:
        for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            x = jnp.tanh(x @ matrix.T + bias)
        return (x @ weights[-2].T + weights[-1])[0]

    def loss(weights: Sequence[Any], points: Any) -> Any:
        u = jax.vmap(folx.forward_laplacian(partial(field, weights)))(points)
        return jnp.mean((u.laplacian + u.x - jnp.sin(points[:, 0]) * jnp.cos(points[:, 1])) ** 2)

    *weights, given = (jnp.asarray(x.detach().numpy()) for x in (*model.parameters(), points))
    step = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(step(weights, given))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, points = Helmholtz(dimensions=10, width=100, depth=5), torch.rand(4096, 10) * 4 - 2
    expected = gradients(model, model, points)
    ours = {
        label: partial(gradients, model, gradgauge.compile(model, **options), points)
        for label, options in (("by default", {}), ("with eager's matrix library", {"times_products": False}))
    }
    rivals = {"torch-jet": with_jet(model, points), "folx": with_folx(model, points)}
    for step in (*ours.values(), *rivals.values()):
        for found, right in zip(step(), expected, strict=True):
            np.testing.assert_allclose(found, right, atol=1e-3 * right.abs().max().item())
    for name, rival in rivals.items():
        for label, step in ours.items():
            result = race(timed(rival), timed(step), 2)
            low, high = result.interval
            print(f"against {name}, {label}: {result.speedup:.2f} ({low:.2f} to {high:.2f})", flush=True)
