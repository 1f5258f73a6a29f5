"""Declaring a contract."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.base.compat.features import FEATURES


class Lacks(Exception):
    """The contract is about something that is not here at all, which its features say for themselves."""


@dataclass(frozen=True)
class Contract:
    test: Callable[[], None]
    features: tuple[str, ...]

    @property
    def claim(self) -> str:
        return self.test.__name__.replace("_", " ")


CONTRACTS: list[Contract] = []


def contract(*features: str) -> Callable[[Callable[[], None]], None]:
    """These features are turned off where the function raises.

    Name none where only a rare model needs the thing, and would meet an error without it.
    """
    if unknown := set(features) - set(FEATURES):
        raise KeyError(f"{unknown} is not in FEATURES")
    return lambda test: CONTRACTS.append(Contract(test, features))


def leaf(*shape: int) -> Tensor:
    return torch.randn(*shape or (3,), requires_grad=True)


def takes(name: str, *parameters: str) -> None:
    """For what is too slow to call: it exists, and has these parameters."""
    function = pkgutil.resolve_name(name)
    for parameter in parameters:
        assert parameter in inspect.signature(function).parameters, f"{name} has no parameter {parameter}"


def error_of(action: Callable[[], object]) -> RuntimeError:
    try:
        action()
    except RuntimeError as error:
        return error
    raise AssertionError("nothing was raised")
