"""The gradient for one key of a TensorDict that also holds integer and unrelated leaves.

`torch.func.grad` differentiates a whole argument, and refuses integers. So the key is split out into an
argument of its own, and `has_aux` brings the model's outputs back from the same forward.
"""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from gradgauge.backends.base import Backend
from gradgauge.case import Case
from gradgauge.case.prepared import PreparedCase
from gradgauge.runner.timed_step import timed_on
from gradgauge.runner.timing import race
from gradgauge.scenarios.figure import Figure

_KINDS = 4


class KeyedGradient(nn.Module):
    def __init__(self, width: int, keys: tuple[str, ...], grad_outside: bool) -> None:
        super().__init__()
        self.keys, self.grad_outside = keys, grad_outside
        self.kinds = nn.Embedding(_KINDS, width)
        self.net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def energy(self, sample: TensorDict) -> Tensor:
        distances = sample["distances"] * sample["positions"].square().sum(-1).sqrt()
        return self.net(self.kinds(sample["kinds"]) / (1 + distances.unsqueeze(-1))).sum()

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        def of_sample(chosen: dict[str, Tensor], rest: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            energy = self.energy(TensorDict({**rest, **chosen}, batch_size=[]))
            return energy, energy

        def of_batch(chosen: dict[str, Tensor], rest: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
            energies, _ = torch.vmap(of_sample)(chosen, rest)
            return energies.sum(), energies

        chosen = {key: batch[key] for key in self.keys}
        rest: dict[str, Any] = {key: leaf for key, leaf in batch.items() if key not in self.keys}
        if self.grad_outside:
            slopes, energies = torch.func.grad(of_batch, has_aux=True)(chosen, rest)
        else:
            slopes, energies = torch.vmap(torch.func.grad(of_sample, has_aux=True))(chosen, rest)
        named = {"forces" if key == "positions" else f"d_{key}": slope for key, slope in slopes.items()}
        return {
            "energy": energies,
            **{name: -slope if name == "forces" else slope for name, slope in named.items()},
        }


def case(samples: int, atoms: int, width: int, key: str, grad_outside: bool = False) -> Case:
    leaves = {
        "distances": torch.rand(samples, atoms) + 0.5,
        "positions": torch.randn(samples, atoms, 3),
        "kinds": torch.randint(_KINDS, (samples, atoms)),
        "unrelated": torch.randn(samples, atoms, 4 * width),
    }
    model = KeyedGradient(width, (key,), grad_outside).requires_grad_(False)
    return Case(model, (TensorDict(leaves, batch_size=[samples]),))


def cost_of_unrelated_leaves(prepared: PreparedCase, backend: Backend) -> Iterator[Figure]:
    (batch,) = prepared.inputs.args
    one, every = prepared.original.copy().fn, prepared.original.copy().fn
    assert isinstance(every, KeyedGradient)
    every.keys = tuple(key for key, leaf in batch.items() if leaf.is_floating_point())
    cost = race(
        timed_on(prepared.device, lambda: every(batch)), timed_on(prepared.device, lambda: one(batch))
    ).speedup
    extra = sum(result.nbytes for result in every(batch).values()) - sum(
        r.nbytes for r in one(batch).values()
    )
    sentence = f"Differentiating every float leaf takes {cost:.3g}x the time of one key."
    yield Figure("all_leaves_time", cost, "x", sentence)
    yield Figure(
        "all_leaves_bytes", extra, "bytes", f"It also returns {extra / 2**20:.2f} MiB of unwanted gradients."
    )
