"""What an engine provides. An engine runs one graph and knows nothing of autograd."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule

from gradgauge.errors import UsageError

Decompositions = Mapping[Any, Callable[..., Any]]


@dataclass(frozen=True)
class Built:
    """A graph, ready to run.

    Attributes:
        run: Takes the graph's inputs as one list, which it may empty to free them early, and returns
            the outputs. It is called with gradients off, and never changes an input.
        in_torch: The ops that the engine left to PyTorch, one entry for each node, as `aten.mm.default`.
        dump: Gives the bytes that `Engine.load` reads; None if there is no saved form.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    in_torch: tuple[str, ...] = ()
    dump: Callable[[], bytes] | None = None


class Engine:
    """Builds functional ATen graphs. Constructor arguments are the engine's options.

    A graph's nodes are placeholders, ATen ops that change no input, `getitem`, and one flat tuple of
    outputs. Each has a fake tensor in `meta["val"]`. No output is None, but an output may be repeated,
    or be an input or a view of one. Tensors arrive with the strides in `meta["val"]`; outputs may
    have any strides, as long as they are laid out alike on every run.

    Attributes:
        name: What users call it.
        symbolic: Whether it takes symbolic sizes. If so, inputs may also be integers, and
            nodes may do arithmetic on them. If not, each new size is built anew. A build serves the sizes
            that the graph's shape environment allows afterwards; if it raises, fixed sizes are tried.
        fuses: Whether recomputing a cheap op in the backward costs less than saving its result.
    """

    name: ClassVar[str]
    symbolic: ClassVar[bool] = False
    fuses: ClassVar[bool] = False

    def unavailable(self, device: torch.device) -> str | None:
        """Why this machine cannot run the engine on `device`, with the remedy."""
        return None

    def uses_tf32(self) -> bool | None:
        """Whether its float32 products may round to TF32. None if it follows torch's own switches."""
        return None

    def decompositions(self) -> Decompositions:
        """Replacements for ops, applied while tracing and after autograd has had its say."""
        return {}

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        """Build `graph`, which is the engine's to change.

        `inputs` are real examples, one for each placeholder. No fake mode is active, and gradients
        are off. A graph that the engine must not run raises `UsageError`.
        """
        raise NotImplementedError

    def load(self, dumped: bytes) -> Built:
        """Read what `Built.dump` gave, in another process."""
        raise UsageError(f"The {self.name} engine has no saved form. Compile with another engine.")

    def identity(self) -> str:
        """Everything besides the graph that decides what `build` makes; part of the disk cache's key.

        An engine that rests on another library adds that library's version.
        """
        return f"{type(self).__module__}.{type(self).__qualname__}{sorted(vars(self).items())}"
