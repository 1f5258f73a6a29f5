"""Per-sample gradients of a small transformer, by `vmap(grad)`."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradgauge.backends.base import Backend
from gradgauge.case import Case
from gradgauge.case.prepared import PreparedCase
from gradgauge.runner.timed_step import timed_on
from gradgauge.runner.timing import race
from gradgauge.scenarios.figure import Figure

_HEADS = 4
_CLASSES = 10


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.classifier = nn.Linear(width, _CLASSES)

    def forward(self, tokens: Tensor, label: Tensor) -> Tensor:
        """The loss of one sequence."""
        queries, keys, values = (
            self.projections(self.norm(tokens)).unflatten(-1, (3, _HEADS, -1)).permute(1, 2, 0, 3)
        )
        attention = torch.softmax(queries @ keys.mT / keys.shape[-1] ** 0.5, dim=-1)
        tokens = tokens + (attention @ values).transpose(0, 1).flatten(1)
        return functional.cross_entropy(self.classifier((tokens + self.mlp(tokens)).mean(0)), label)


class PerSample(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        def loss(weights: dict[str, Tensor], *sample: Tensor) -> Tensor:
            return torch.func.functional_call(self.model, weights, sample)

        weights = {name: weight.detach() for name, weight in self.model.named_parameters()}
        return torch.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(weights, tokens, labels)

    def by_loop(self, tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        weights = dict(self.model.named_parameters())
        rows = [
            torch.autograd.grad(self.model(*sample), list(weights.values()))
            for sample in zip(tokens, labels, strict=True)
        ]
        return {
            name: torch.stack(column) for name, column in zip(weights, zip(*rows, strict=True), strict=True)
        }


def case(samples: int, length: int, width: int) -> Case:
    batch = torch.randn(samples, length, width), torch.randint(_CLASSES, (samples,))
    return Case(PerSample(Transformer(width)), batch)


def against_a_loop(prepared: PreparedCase, backend: Backend) -> Iterator[Figure]:
    model, batch = prepared.original.copy().fn, prepared.inputs.args
    assert isinstance(model, PerSample)
    with backend.switches():
        transformed = backend.compile(model, batch, {}).fn
        looped, mapped = model.by_loop(*batch), transformed(*batch)
        gap = max(
            float((mapped[name] - rows).abs().max() / rows.abs().max()) for name, rows in looped.items()
        )
        speedup = race(
            timed_on(prepared.device, lambda: model.by_loop(*batch)),
            timed_on(prepared.device, lambda: transformed(*batch)),
        ).speedup
    yield Figure(
        "speedup_over_loop", speedup, "x", f"vmap(grad) runs at {speedup:.3g}x the speed of a Python loop."
    )
    yield Figure(
        "gap_to_loop", gap, "", f"Its gradients differ from the loop's by at most {gap:.1e} of their size."
    )
