"""The ways in which people ask for gradients."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from gradgauge.steps.call import Tape

Way = Callable[[Tape], None]


def only(tensors: Mapping[str, Tensor], names: Collection[str] | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if names is None or name in names}


def pull_back(
    tape: Tape, results: Mapping[str, Tensor], targets: Mapping[str, Tensor], **options: bool
) -> dict[str, Tensor | None]:
    """`autograd.grad` under seeded cotangents."""
    if not (results and targets):
        return dict.fromkeys(targets)
    cotangents = [tape.cotangent(name, result) for name, result in results.items()]
    found = torch.autograd.grad(
        list(results.values()), list(targets.values()), cotangents, allow_unused=True, **options
    )
    return dict(zip(targets, found, strict=True))


def record_all(tape: Tape, what: str, gradients: Mapping[str, Tensor | None]) -> None:
    for target, gradient in gradients.items():
        tape.record(what, target, gradient)


def by_backward(rounds: int = 1) -> Way:
    """`backward()`; further rounds accumulate into `.grad`."""

    def differentiate(tape: Tape) -> None:
        for round_ in range(rounds):
            if results := tape.forward():
                cotangents = [tape.cotangent(name + "+" * round_, result) for name, result in results.items()]
                torch.autograd.backward(list(results.values()), cotangents)
        record_all(tape, "gradient", {name: target.grad for name, target in tape.targets.items()})

    return differentiate


def by_grad(outputs: Collection[str] | None = None, targets: Collection[str] | None = None) -> Way:
    """`autograd.grad`, of some outputs for some targets; of all and for all by default."""

    def differentiate(tape: Tape) -> None:
        record_all(
            tape, "gradient", pull_back(tape, only(tape.forward(), outputs), only(tape.targets, targets))
        )

    return differentiate
