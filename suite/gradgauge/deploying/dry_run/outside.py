"""The ops that a call runs outside its graphs, such as a neighbour search or the code at a graph break.

They are found by watching the dispatcher during a call, so nothing here knows why a route leaves an op out.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradgauge.base.compat import TorchDispatchMode, leaves, tree_map
from gradgauge.deploying.dry_run.segment import Segment
from gradgauge.deploying.dry_run.sources import telling_line
from gradgauge.errors import UsageError

Signature = tuple[Any, ...]

_CAUSES = {
    torch.Tag.dynamic_output_shape: "the size of its result depends on the data",
    torch.Tag.data_dependent_output: "Python reads its result",
}


class _OpWatcher(TorchDispatchMode):
    supports_higher_order_operators = True
    _entry: FrameType | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would fall back to eager under this mode

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._entry = sys._getframe()
        with self:
            return fn(*args, **kwargs)

    def line(self) -> str | None:
        """Only frames inside `call` count: those beyond belong to whoever asked for the dry run."""
        frames = takewhile(lambda each: each[0] is not self._entry, traceback.walk_stack(sys._getframe()))
        return telling_line([(frame.f_code.co_filename, number) for frame, number in frames][::-1])


def _signature(op: Any, args: Any) -> Signature:
    dense = (x for x in leaves(args) if isinstance(x, Tensor) and not x.is_nested)
    return op, *((x.shape, x.dtype) for x in dense)


class EagerLines(_OpWatcher):
    """The lines at which eager runs each op, by its inputs' shapes. A replayed op has no line of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[Signature, set[str | None]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.lines.setdefault(_signature(op, args), set()).add(self.line())
        return op(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Node:
    op: Any
    arguments: Any
    results: Sequence[int]
    signature: Signature
    line: str | None


class _Tape:
    """Consecutive ops, kept so that they can run again as a segment."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self._inputs: dict[int, Tensor] = {}
        self._values: list[Any] = []  # keeps each tensor alive, and so its id its own
        self._numbers: dict[int, int] = {}
        self._with_grad: list[Any] = []

    def run(self, op: Any, args: Any, kwargs: Mapping[str, Any], line: str | None) -> Any:
        arguments, signature = tree_map(self._slot, (args, kwargs)), _signature(op, args)
        made = op(*args, **kwargs)
        self.nodes.append(_Node(op, arguments, [self._add(each) for each in leaves(made)], signature, line))
        self._with_grad += leaves(made) if torch.is_grad_enabled() else ()
        return made

    def _add(self, value: Any) -> int:
        self._numbers[id(value)] = len(self._values)
        self._values.append(value)
        return len(self._values) - 1

    def _slot(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._numbers:
            self._inputs[self._add(value)] = value.detach().clone()
        return _Slot(self._numbers[id(value)])

    def segment(self, eager_lines: Mapping[Signature, set[str | None]]) -> Segment:
        def line(node: _Node) -> str | None:
            alike = eager_lines.get(node.signature, ())
            return node.line or (next(iter(alike)) if len(alike) == 1 else None)

        nodes, places = self.nodes, list(self._inputs)
        return OutsideSegment(
            block="outside",
            module=None,
            in_pytorch=lambda inputs: _replay(nodes, dict(zip(places, inputs, strict=True))),
            ops=tuple(str(node.op) for node in nodes),
            reason=_reason([node.op for node in nodes]),
            needs_grad=any(isinstance(x, Tensor) and x.requires_grad for x in self._with_grad),
            lines=tuple(dict.fromkeys(filter(None, map(line, nodes)))),
            example_inputs=tuple(self._inputs.values()),
        )


def _replay(nodes: Sequence[_Node], values: dict[int, Any]) -> list[Any]:
    """The results that no later op reads."""
    unread: dict[int, Any] = {}

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, _Slot):
            return leaf
        unread.pop(leaf.number, None)
        return values[leaf.number]

    for node in nodes:
        args, kwargs = tree_map(value, node.arguments)
        made = dict(zip(node.results, leaves(node.op(*args, **kwargs)), strict=True))
        values |= made
        unread |= made
    return list(unread.values())


def _reason(ops: Sequence[Any]) -> str:
    causes = (
        f"{op}: {cause}"
        for op in dict.fromkeys(ops)
        for tag, cause in _CAUSES.items()
        if tag in getattr(op, "tags", ()) and op is not torch.ops.aten.index.Tensor  # tagged for masks alone
    )
    return "; ".join(["runs outside the traced graphs", *causes])


class OutsideSegment(Segment):
    def put_back(self, built: Any) -> None:
        if built is not None:
            raise UsageError(
                f"{self.name} runs outside the traced graphs, so nothing can take its place. "
                "Change those ops in the model."
            )


class OutsideOps(_OpWatcher):
    """Hands `found` a segment for each run of ops between two segments of the graphs."""

    def __init__(
        self, found: Callable[[Segment], None], eager_lines: Mapping[Signature, set[str | None]]
    ) -> None:
        super().__init__()
        self._found, self._eager_lines = found, eager_lines
        self._tape: _Tape | None = _Tape()

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = super().call(fn, *args, **kwargs)
        with self.paused():
            return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        tape, self._tape = self._tape, None
        # Views alone run no kernel, and autograd makes some of its own around every graph.
        if tape and not all(getattr(node.op, "is_view", False) for node in tape.nodes):
            self._found(tape.segment(self._eager_lines))
        try:
            yield
        finally:
            self._tape = tape and _Tape()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Neither computes anything.
        if self._tape is None or str(op).startswith(("profiler.", "aten._assert_async.")):
            return op(*args, **(kwargs or {}))
        return self._tape.run(op, args, kwargs or {}, self.line())
