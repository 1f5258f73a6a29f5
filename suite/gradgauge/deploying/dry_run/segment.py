"""One segment of a split graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from gradgauge.base.compat import leaves
from gradgauge.engines.segmented import BuildError, Plan, SegmentedEngine
from gradgauge.engines.segmented.chain import Run
from gradgauge.errors import UsageError


@dataclass(eq=False, repr=False)
class Segment:
    """Call it with its inputs, such as `example_inputs`, to get a tuple of its outputs.

    In the partition's document, `target` (`engine` or `torch`) and the `shape` and `dtype` of its `inputs`
    stand for `module`, `engine` and `example_inputs`.

    Attributes:
        name: Its method on the partition.
        block: The partitioner's name for it, as in Torch-TensorRT's own dry run.
        module: Its ops as a PyTorch graph. None for autograd's backward and for ops outside the graphs.
        engine: The engine that would run it, or None if it stays in PyTorch.
        ops: Its ATen ops, in order.
        reason: Why it stays in PyTorch.
        needs_grad: Whether a gradient passes through it.
        lines: The source lines that it comes from. A backward op has its forward's line.
        example_inputs: Its inputs in the dry run.
        built: Whether its last build succeeded; None before any.
        failure: Why that build failed, with the op to blame.
    """

    block: str
    module: GraphModule | None
    in_pytorch: Run
    engine: SegmentedEngine | None = None
    ops: tuple[str, ...] = ()
    reason: str | None = None
    needs_grad: bool = False
    lines: tuple[str, ...] = ()
    name: str = ""
    example_inputs: tuple[Any, ...] = ()
    built: bool | None = None
    failure: str | None = None
    _replacement: Run | None = field(default=None, init=False)

    @property
    def target(self) -> str:
        return "torch" if self.engine is None else "engine"

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        return (self._replacement or self.in_pytorch)(inputs)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(self.example_inputs):
            raise UsageError(
                f"{self.name} takes {len(self.example_inputs)} inputs, not {len(inputs)}. "
                "See its example_inputs."
            )
        # A segment may end inside the model's own `no_grad`.
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            return tuple(self.run(list(inputs)))

    def build(self, **settings: Any) -> Plan:
        """Build it alone, with these of the engine's settings. A `BuildError` names the op to blame."""
        if self.engine is None or self.module is None:
            raise UsageError(f"{self.name} stays in PyTorch ({self.reason}). Build an engine segment.")
        try:
            plan = self.engine.plan(self.module, **settings)
        except BuildError as error:
            self.built, self.failure = False, str(error)
            raise
        self.built, self.failure = True, None
        return plan

    def put_back(self, built: Plan | Callable[..., Sequence[Any]] | None) -> None:
        """From now on run this in its place: a plan from `build`, a function like it, or None for PyTorch."""
        if built is None:
            self._replacement = None
        elif not isinstance(built, Plan):
            self._replacement = lambda inputs: built(*inputs)
        elif self.engine is None or self.module is None:
            raise UsageError(f"{self.name} stays in PyTorch, so it takes no plan. Give it a function.")
        else:
            try:
                built.check_against(self.module)
            except BuildError as error:
                raise UsageError(f"That plan is not for {self.name}: {error}. Use its own build().") from None
            self._replacement = self.engine.open(built)

    def document(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "block": self.block,
            "target": self.target,
            "ops": list(self.ops),
            "reason": self.reason,
            "inputs": [_described(value) for value in leaves(self.example_inputs)],
            "needs_grad": self.needs_grad,
            "built": self.built,
            "failure": self.failure,
            "lines": list(self.lines),
        }

    def __repr__(self) -> str:
        return f"<Segment {self.name}: {len(self.ops)} ops>"


def _described(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    return {"shape": [], "dtype": type(value).__name__}
