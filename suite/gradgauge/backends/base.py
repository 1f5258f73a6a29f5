"""What a backend provides. The runner knows backends only through these classes."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gradgauge.backends.recipe import Recipe
from gradgauge.errors import Unfit


@dataclass(frozen=True)
class Evidence:
    """How often compiled code ran.

    Attributes:
        forward: Runs of compiled forward code.
        backward: Runs of compiled backward code; None where the backend leaves that to autograd.
        facts: Anything else worth reporting, as JSON values.
        fallback: Why nothing was compiled, if the backend can tell.
    """

    forward: int
    backward: int | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    fallback: str | None = None


class Compiled:
    """A compiled callable, with the signature and results of the original.

    Attributes:
        fn: The callable.
        module: Where the compiled code keeps parameters and buffers, if not in the original.
    """

    def __init__(self, fn: Callable[..., Any], module: torch.nn.Module | None = None) -> None:
        self.fn = fn
        self.module = module

    def watching(self) -> AbstractContextManager[object]:
        """Surrounds each judged call and its backward, to gather evidence too costly for timed calls."""
        return nullcontext()

    def evidence(self) -> Evidence | None:
        """What has run so far. None means that the backend cannot tell, and is judged on values alone."""
        return None

    def follow_mode(self) -> None:
        """Called after the original switched between train and eval."""

    def save(self, folder: Path) -> None:
        """Write what `Backend.load` needs into an empty folder."""
        raise Unfit("this backend has no saved form")


class Backend:
    """Turns a callable into a compiled one. Constructor arguments are the backend's options."""

    traces_with_dynamo = False  # the model itself, and not a graph that was made from it

    def unavailable(self, device: torch.device) -> str | None:
        """Why this machine cannot run the backend, with the remedy."""
        return None

    def switches(self) -> AbstractContextManager[object]:
        """Global settings that hold while this backend compiles or runs, and never for eager."""
        return nullcontext()

    def uses_tf32(self) -> bool | None:
        """Whether its float32 products may round to TF32. None if it follows torch's own switches."""
        return None

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        """Compile `fn` afresh. The example arguments are copies, free to be run and changed."""
        raise NotImplementedError

    def compile_transform(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Compiled:
        """Compile a function that applies `torch.func` transforms to the case."""
        return self.compile(fn, args, {})

    def load(self, folder: Path) -> Compiled:
        """Read what `Compiled.save` wrote, in another process.

        The result's `module` names its parameters and buffers as the saved one's did, or as the
        original does if the saved one had no `module`.
        """
        raise Unfit("this backend has no saved form")

    def recipe(self) -> Recipe | None:
        """This backend as source, for a reproducer. Without one, the script imports the backend itself."""
        return None

    def with_eager_draws(self) -> "Backend | None":
        """A variant that draws the same random numbers as eager, for a backend that draws its own."""
        return None

    def on_own_blocks(self) -> "Backend | None":
        """A variant that compiles just those blocks which the case itself gives to `torch.compile`."""
        return None

    def from_users_cache(self) -> "Backend | None":
        """A variant that compiles nothing, and runs the graphs that a cache on disk holds for the case."""
        return None

    def excuse(self, error: Exception) -> str | None:
        """A note to record in place of a verdict, for a refusal that says nothing about the gradient."""
        return None


def lacking(what: str, backend: str, release: str) -> str:
    """Why a backend is unavailable under this release, and the commands that run it under one that has it."""
    return (
        f"torch {torch.__version__} has no {what}. Use a release that has: "
        f"`gradgauge check FILE --backend {backend} --torch {release}` or `gradgauge run torch={release}`."
    )


def copy_modes(original: torch.nn.Module, duplicate: torch.nn.Module) -> None:
    """Give each submodule of a compiled copy the mode of the original's namesake."""
    modes = {name: module.training for name, module in original.named_modules()}
    for name, module in duplicate.named_modules():
        if name in modes:
            module.training = modes[name]
