"""A function or module with example arguments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradgauge.errors import UsageError


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A tuple or list holds the positional arguments; anything else is the only one."""
    return tuple(args) if type(args) in (tuple, list) else (args,)


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, example: Any) -> "Inputs":
        """Read `args`, or `(args, kwargs)` with `args` a tuple."""
        if isinstance(example, Inputs):
            return example
        parts = as_arguments(example)
        if len(parts) == 2 and type(parts[0]) is tuple and type(parts[1]) is dict:
            return cls(*parts)
        return cls(parts)


@dataclass(frozen=True)
class WatchedCall:
    """A call of a training run, as `gradgauge watch` writes it into a case file.

    Attributes:
        example: Its arguments' place in `Case.more_inputs`; None for the case's own.
        numbers: The values that the function's Python numbers had, by name.
    """

    label: str
    example: int | None = None
    numbers: Mapping[str, float] = field(default_factory=dict)
    autocast: tuple[str, str] | None = None
    mode: str | None = None


@dataclass(frozen=True)
class Case:
    """What to differentiate.

    Attributes:
        fn: A function or module.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        wrt: The tensors to take gradients for, by argument name, dict key, parameter name or
            submodule name. By default, every argument and parameter that requires grad.
            Other parameters are frozen.
        more_inputs: Further examples for the `reshape` probe, each `args` or `(args, kwargs)`.
        batch_dims: The dimension along which inputs hold independent samples: one number for
            every input, or a mapping from names as in `wrt`. `vmap_grad` and `reshape` use it.
        loss: Turns `fn`'s result into the scalar to differentiate. It is never compiled.
        reference: A plain function with the same arguments, which `fn` must agree with in `consistency`.
        watched_calls: The calls that led a training run to a fault. `first_order` repeats them first.
    """

    fn: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrt: Sequence[str] | None = None
    more_inputs: Sequence[Any] = ()
    batch_dims: int | Mapping[str, int] | None = None
    loss: Callable[[Any], Any] | None = None
    reference: Callable[..., Any] | None = None
    watched_calls: Sequence[WatchedCall] = ()

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(
                f"A case starts with a function or module, not {type(self.fn).__name__}. "
                "Give (fn, args) or (fn, args, kwargs)."
            )
        if not isinstance(self.kwargs, Mapping | None):
            raise UsageError(
                f"A case's keyword arguments must be a dict, not {type(self.kwargs).__name__}. "
                "Put all positional arguments in one tuple: (fn, (x, y))."
            )
        if not (self.reference is None or callable(self.reference)):
            raise UsageError(
                f"A case's reference must be a function, not {type(self.reference).__name__}. "
                "Give one that takes the same arguments."
            )
        object.__setattr__(self, "args", as_arguments(self.args))
        object.__setattr__(self, "kwargs", dict(self.kwargs or {}))
        object.__setattr__(self, "more_inputs", tuple(map(Inputs.of, self.more_inputs)))
        if isinstance(self.wrt, str):
            object.__setattr__(self, "wrt", (self.wrt,))

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.args, self.kwargs)
