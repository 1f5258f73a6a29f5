"""A backend as lines of Python, for a script that stands alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """Its expressions may use `torch`, and the names given for each.

    Attributes:
        stage: What is to blame for a fault that none of the `earlier` recipes shows.
        compile: Compiles `model`; a tracer also gets `args`, a tuple of tensors.
        setup: Statements that come first, in the process that compiles or loads.
        optional_setup: Further statements, which a script leaves out where it can.
        traces: It takes and returns only tensors, and runs the model while compiling.
        save: Writes `program`, which `compile` gave, to the file at `path`. It may use `args` and `kwargs`.
        load: Reads it from there.
        runnable: What is called, given `program`.
        function: A function of the user's, which `compile` names once, as `function`.
        earlier: The same pipeline cut short, first stage first.
        without_each_part: The same pipeline with one part switched off, which its `stage` names.
    """

    stage: str
    compile: str
    setup: tuple[str, ...] = ()
    optional_setup: tuple[str, ...] = ()
    traces: bool = False
    save: str | None = None
    load: str | None = None
    runnable: str = "program"
    function: Callable[..., Any] | None = None
    earlier: tuple["Recipe", ...] = ()
    without_each_part: tuple["Recipe", ...] = ()

    def after(self, *setup: str) -> "Recipe":
        """With these statements first, in all its variants too."""
        return replace(
            self,
            setup=(*setup, *self.setup),
            earlier=tuple(each.after(*setup) for each in self.earlier),
            without_each_part=tuple(each.after(*setup) for each in self.without_each_part),
        )


def keywords(**options: Any) -> str:
    """Further arguments of a call, as source."""
    return "".join(
        f", {key}={value!r}" if key.isidentifier() else f", **{ {key: value}!r}"
        for key, value in options.items()
    )
