"""A built segment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from gradgauge.engines.segmented.nodes import is_size, placeholders, results, shape_of
from gradgauge.engines.symbols import Size, Sizes, at


class BuildError(RuntimeError):
    """An engine could not build a segment.

    Attributes:
        node: The name of the graph's node that is to blame, where that is known.
    """

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


class NeedsFixedSizes(RuntimeError):
    """The engine would run more of this graph if its sizes were not symbolic."""


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Any, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, node: Node) -> "TensorSpec":
        return cls(shape_of(node), node.meta["val"].dtype)

    def at(self, sizes: Sizes) -> "TensorSpec":
        return TensorSpec(tuple(at(sizes, size) for size in self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


class SizeRanges(NamedTuple):
    """The values of the symbolic sizes at the three points of an optimisation profile."""

    smallest: Sizes
    usual: Sizes
    largest: Sizes


@dataclass(frozen=True)
class Plan:
    """A serialised engine.

    Attributes:
        blob: A TensorRT engine or an ONNX model.
        inputs: What it takes, by name and in order, as the library itself reports it.
        outputs: What it gives, likewise.
        settings: What it was built with.
        formulas: The numbers that it takes besides, which follow from symbolic sizes.
        ranges: The sizes that it serves, if they are symbolic and bounded.
        profile: Each varying input's smallest, usual and largest shape, as the library reports them.
        device: Where the graph has its results, for a call whose inputs do not show it.
    """

    blob: bytes = field(repr=False)
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    settings: Mapping[str, Any]
    formulas: Mapping[str, Size] = field(default_factory=dict)
    ranges: SizeRanges | None = None
    profile: Mapping[str, tuple[tuple[int, ...], ...]] | None = None
    device: torch.device | None = None

    def check_against(self, graph: GraphModule) -> None:
        """Raise unless the engine takes and gives exactly what the graph does."""
        tensors = [node for node in placeholders(graph) if not is_size(node)]
        sides = (("inputs", self.inputs, tensors), ("outputs", self.outputs, results(graph)))
        for side, specs, nodes in sides:
            if len(specs) != len(nodes):
                raise BuildError(f"the engine has {len(specs)} {side} where the graph has {len(nodes)}")
            for spec, node in zip(specs.values(), nodes, strict=True):
                if spec != TensorSpec.of(node):
                    raise BuildError(
                        f"the engine has {spec} among its {side} where the graph has {TensorSpec.of(node)}",
                        node.name if side == "outputs" else None,
                    )
        for name, node in zip(self.inputs, tensors, strict=True) if self.ranges else ():
            spec = TensorSpec.of(node)
            wanted = tuple(spec.at(sizes).shape for sizes in self.ranges or ())
            given = (self.profile or {}).get(name, (spec.shape,) * len(wanted))
            if given != wanted:
                raise BuildError(f"the engine's profile has {given} for {name} where the graph has {wanted}")
