"""The engine. It imports Torch-TensorRT only when used, so that it can say that the extra is missing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from gradgauge.engines.base import Built
from gradgauge.engines.segmented import BuildError, Plan, SegmentedEngine, blocks
from gradgauge.engines.segmented.blocks import Block
from gradgauge.engines.segmented.chain import Run
from gradgauge.engines.segmented.engine import FORCED, NO_CONVERTER
from gradgauge.engines.segmented.lowering import Rule
from gradgauge.engines.segmented.nodes import (
    HELD,
    dtypes_around,
    find_ops,
    is_op,
    is_size,
    is_sized,
    op_name,
    placeholders,
    results,
)
from gradgauge.engines.segmented.plan import NeedsFixedSizes
from gradgauge.engines.tensorrt import profiles, stand_ins
from gradgauge.engines.tensorrt.faults import (
    FAITHFUL_SETTINGS,
    FAULTY_DECOMPOSITIONS,
    FIXED_SIZES_ONLY,
    known_fault,
)
from gradgauge.engines.tensorrt.running import LoadedPlan, gpu_of, on_gpu
from gradgauge.errors import UsageError

# From the support matrix of TensorRT for RTX 1.5. It also lists 7.5, which needs a builder flag that
# Torch-TensorRT does not set.
_RTX_CAPABILITIES = ((8, 6), (8, 9), (12, 0))


def internals() -> Any:
    """`library.py`, which can be imported only inside `TensorRTEngine.library()`."""
    return import_module("gradgauge.engines.tensorrt.library")


@cache
def _versions() -> list[tuple[str, str]]:
    return sorted((one.name, one.version) for one in distributions() if "tensorrt" in (one.name or ""))


def _unsupported_by_rtx(device: torch.device) -> str | None:
    if not find_spec("tensorrt_rtx") or find_spec("tensorrt_libs"):
        return None
    capability = torch.cuda.get_device_capability(device)
    if capability in _RTX_CAPABILITIES or capability >= _RTX_CAPABILITIES[-1]:
        return None
    return (
        f"TensorRT for RTX cannot run on the {torch.cuda.get_device_name(device)}, whose compute capability "
        f"is {capability[0]}.{capability[1]}. Change to standard TensorRT: "
        "pip uninstall torch-tensorrt-rtx tensorrt-rtx && pip install torch-tensorrt "
        f"torch=={torch.__version__.partition('+')[0]}"
    )


def _hold_on_cpu(graph: GraphModule) -> None:
    """An engine's results are on its GPU. In PyTorch, arithmetic on 0-d CPU tensors stays on the CPU."""
    made = {node: node.meta["val"] for node in graph.graph.nodes if is_sized(node.meta.get("val"))}
    if any(value.is_cuda for value in made.values()):
        for node, value in made.items():
            if value.is_cpu:
                node.meta.setdefault(HELD, "computes on the CPU")


class TensorRTEngine(SegmentedEngine):
    """Settings are those of `torch_tensorrt.dynamo.CompilationSettings`.

    Args:
        tf32: Let matrix products round to TF32, which keeps about three digits of a gradient.
        largest_size: Make the first build serve every symbolic size up to this. By default a build
            serves up to twice the sizes of the call that needs it.
    """

    name = "tensorrt"
    symbolic = True
    own_defaults: ClassVar[Mapping[str, Any]] = FAITHFUL_SETTINGS

    def __init__(self, *, tf32: bool = False, largest_size: int | None = None, **options: Any) -> None:
        if largest_size is not None and (type(largest_size) is not int or largest_size < 2):
            raise UsageError(f"largest_size cannot be {largest_size!r}. Give a whole number of 2 or more.")
        self.largest_size = largest_size
        if "use_fast_partitioner" in options:
            options["partitioner"] = "fast" if options.pop("use_fast_partitioner") else "global"
        super().__init__(**{"disable_tf32": not tf32, **self.own_defaults, **options})

    def missing_library(self) -> str | None:
        return stand_ins.missing()

    def unavailable(self, device: torch.device) -> str | None:
        if not torch.cuda.is_available():
            return (
                "TensorRT needs an NVIDIA GPU, and there is none here. "
                "`gradgauge partition --build` splits and builds without one."
            )
        if device.type != "cuda":
            return f"TensorRT runs on a CUDA device, not on {device.type}. Move the model to the GPU."
        return self.missing_library() or _unsupported_by_rtx(device)

    def uses_tf32(self) -> bool:
        return not self.settings["disable_tf32"]

    def identity(self) -> str:
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        return f"{super().identity()}{_versions()}{card}"

    @contextmanager
    def library(self) -> Iterator[None]:
        with stand_ins.torch_tensorrt(), internals().configured(self.compilation_settings()):
            yield

    def as_shipped(self, options: Mapping[str, Any]) -> SegmentedEngine:
        return ShippedTensorRT(**options)

    def own_decompositions(self) -> dict[Any, Rule]:
        rules = internals().decompositions(self.compilation_settings())
        return {op: rule for op, rule in rules.items() if op.overloadpacket not in FAULTY_DECOMPOSITIONS}

    def lower(self, graph: GraphModule) -> GraphModule:
        profiles.bound_sizes(graph, self.largest_size)
        lowered = self._after_passes(super().lower(graph))
        _hold_on_cpu(lowered)
        return lowered

    def _after_passes(self, lowered: GraphModule) -> GraphModule:
        if any(map(is_size, placeholders(lowered))):
            return internals().constants_folded(lowered, self.compilation_settings())
        if any(dtype.is_complex for node in lowered.graph.nodes for dtype in dtypes_around(node)):
            # Its passes would turn complex inputs and outputs into pairs of reals.
            return lowered
        before = results(lowered)
        passed = {
            at: node for at, node in enumerate(before) if isinstance(node, Node) and node.op == "placeholder"
        }
        lowered = internals().after_decompositions(lowered, self.compilation_settings())
        # Its passes copy an input that is also an output, and leave the copy undescribed.
        output = next(iter(reversed(lowered.graph.nodes)))
        output.args = (tuple(passed.get(at, node) for at, node in enumerate(results(lowered))),)
        lowered.graph.eliminate_dead_code()
        for node in lowered.graph.nodes:
            if node.target is torch.ops.aten.clone.default and "val" not in node.meta:
                node.meta.update(node.all_input_nodes[0].meta)
        lowered.recompile()
        return lowered

    def lacks(self, node: Node) -> str | None:
        if not internals().has_converter(node.target):
            return NO_CONVERTER
        if fault := known_fault(node):
            return fault
        if internals().converts(node):
            return None
        if internals().converts_at_fixed_sizes(node):
            return FIXED_SIZES_ONLY
        return "the converter refuses these arguments"

    def blocks(self, graph: GraphModule, takes: Callable[[Node], bool]) -> tuple[Block, ...]:
        if not any(map(is_op, graph.graph.nodes)):
            return ()
        # As in Torch-TensorRT, the global partitioner takes over where the fast one gives up.
        if self.partitioner == "fast" and (
            runs := internals().fast_partition(graph, takes, self.min_block_size)
        ):
            return blocks.in_sequence(graph, runs)
        return blocks.around(graph, internals().global_partition(graph, takes, self.min_block_size))

    def settings_for(self, lowered: GraphModule) -> dict[str, Any]:
        ranges = profiles.size_ranges(lowered, self.largest_size)
        for node in filter(is_op, lowered.graph.nodes) if ranges else ():
            if self.refusal(node) == FIXED_SIZES_ONLY:
                raise NeedsFixedSizes(f"{op_name(node)}: {FIXED_SIZES_ONLY}")
        return {"ranges": ranges}

    def convert(self, segment: GraphModule, settings: Mapping[str, Any]) -> Plan:
        given = dict(settings)
        if not (ranges := given.pop("ranges", None)):
            return internals().build(segment, given)
        try:
            profiles.guard_profile(segment, ranges)
            return internals().build(segment, given, ranges)
        except BuildError as error:
            raise NeedsFixedSizes(str(error)) from error

    def build(self, graph: GraphModule, inputs: Sequence[Any]) -> Built:
        floats = {value.dtype for value in inputs if isinstance(value, Tensor) and value.is_floating_point()}
        if floats == {torch.float64}:
            raise UsageError(
                "TensorRT has no float64, and would compute in float32 without saying so. "
                "Convert the model and its inputs with .float(), or choose another engine."
            )
        with on_gpu(gpu_of(inputs)):
            return super().build(graph, inputs)

    def open(self, plan: Plan) -> Run:
        gpu = plan.device if plan.device and plan.device.type == "cuda" else torch.device("cuda")
        if reason := self.unavailable(gpu):
            raise UsageError(reason)

        def load() -> Callable[..., Any]:
            with self.library():
                return internals().load(plan)

        return LoadedPlan(plan, load)

    def compilation_settings(self) -> Any:
        return internals().compilation_settings(
            {**self.settings, "torch_executed_ops": set(find_ops(self.torch_executed_ops))}
        )


class ShippedTensorRT(TensorRTEngine):
    """Torch-TensorRT with its own defaults, and without gradgauge's workarounds."""

    keeps_draws_in_order = False
    own_defaults: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"tf32": True, "min_block_size": internals().DEFAULT_MIN_BLOCK_SIZE, **options})

    def stock_graph(self, program: ExportedProgram) -> GraphModule:
        return internals().decomposed(program, self.compilation_settings())

    def stock_lowered(self, graph: GraphModule) -> GraphModule:
        return internals().after_decompositions(graph, self.compilation_settings())

    def refusal(self, node: Node) -> str | None:
        if op_name(node) in self.torch_executed_ops:
            return FORCED
        if internals().converts(node):
            return None
        return (
            "the converter refuses these arguments"
            if internals().has_converter(node.target)
            else NO_CONVERTER
        )
