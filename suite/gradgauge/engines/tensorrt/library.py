"""Torch-TensorRT's private names. Tried on 2.13, the RTX flavour.

Import this file, and call its functions, only inside `stand_ins.torch_tensorrt()`.
"""

import dataclasses
import inspect
import logging
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorrt
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.splitter_base import FxNetSplitterInternalError
from torch_tensorrt import dtype
from torch_tensorrt.dynamo import CompilationSettings, lowering
from torch_tensorrt.dynamo.conversion._ConverterRegistry import DYNAMO_CONVERTERS
from torch_tensorrt.dynamo.conversion._TRTInterpreter import TRTInterpreter
from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor
from torch_tensorrt.dynamo.lowering.passes.constant_folding import constant_fold
from torch_tensorrt.dynamo.partitioning import _adjacency_partitioner, _global_partitioner
from torch_tensorrt.dynamo.runtime import TorchTensorRTModule

from gradgauge.base.util.files import is_private
from gradgauge.base.util.names import resolve
from gradgauge.engines.segmented import BuildError, Plan, SizeRanges, TensorSpec
from gradgauge.engines.segmented.nodes import argument, is_op, is_size, results
from gradgauge.engines.symbols import Size, frozen
from gradgauge.engines.tensorrt.faults import FAITHFUL_SETTINGS
from gradgauge.engines.tensorrt.size_layers import VARYING, SizeLayers, unknown_as_varying
from gradgauge.errors import summarise

aten = torch.ops.aten

DEFAULT_MIN_BLOCK_SIZE = CompilationSettings().min_block_size

_LOGGERS = ("torch_tensorrt", "torch_tensorrt [TensorRT Conversion Context]")
_LONGEST_MESSAGE = 300
_INTEGERS = (torch.int32, torch.int64)


class _Errors(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(textwrap.shorten(record.getMessage(), _LONGEST_MESSAGE, placeholder=" ..."))


@contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """The builder gives its reasons only to the log. Its chatter stays out of the user's."""
    handler = _Errors()
    loggers = [(logger, logger.propagate) for logger in map(logging.getLogger, _LOGGERS)]
    for logger, _ in loggers:
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield handler.messages
    finally:
        for logger, propagated in loggers:
            logger.removeHandler(handler)
            logger.propagate = propagated


@contextmanager
def configured(settings: CompilationSettings) -> Iterator[None]:
    """The converter registry is one for the process, and holds the settings of whoever used it last."""
    before = DYNAMO_CONVERTERS.compilation_settings, DYNAMO_CONVERTERS.disallowed_targets
    DYNAMO_CONVERTERS.set_compilation_settings(settings)
    try:
        with _logged_errors():
            yield
    finally:
        DYNAMO_CONVERTERS.compilation_settings, DYNAMO_CONVERTERS.disallowed_targets = before


def compilation_settings(given: Mapping[str, Any]) -> CompilationSettings:
    known = [field.name for field in dataclasses.fields(CompilationSettings)]
    # A release from before a setting does not have its fault.
    names = [name for name in given if name in known or name not in FAITHFUL_SETTINGS]
    return CompilationSettings(**{resolve("TensorRT setting", name, known): given[name] for name in names})


def has_converter(op: Any) -> bool:
    return any(op in registry for registry in DYNAMO_CONVERTERS.registries)


def converts(node: Node) -> bool:
    """As its partitioners judge a node, with the converter's own look at the arguments."""
    try:
        return bool(_adjacency_partitioner.OpSupportTester().is_node_supported({}, node))
    except IndexError:
        # Some converters look for an argument that was left at its default.
        return False


def converts_at_fixed_sizes(node: Node) -> bool:
    settings = dataclasses.replace(DYNAMO_CONVERTERS.compilation_settings, assume_dynamic_shape_support=True)
    with configured(settings):
        return converts(node)


def decompositions(settings: CompilationSettings) -> dict[Any, Callable[..., Any]]:
    taken = inspect.signature(lowering.get_decompositions).parameters  # later releases take more settings
    return lowering.get_decompositions(**{name: getattr(settings, name) for name in taken})


def after_decompositions(graph: GraphModule, settings: CompilationSettings) -> GraphModule:
    """Its lowering passes, constant folding among them."""
    return lowering.post_lowering(graph, settings)


def constants_folded(graph: GraphModule, settings: CompilationSettings) -> GraphModule:
    """The one pass that a graph with symbolic sizes needs. While it runs, those sizes are inputs."""
    stood_for = {}
    for node in graph.graph.find_nodes(op="get_attr"):
        if is_size(node):
            with graph.graph.inserting_before(node):
                unknown = graph.graph.placeholder(f"unknown_{node.name}")
            node.replace_all_uses_with(unknown, propagate_meta=True)
            stood_for[unknown] = node.target
    graph = constant_fold(graph, settings)
    for unknown, target in stood_for.items():
        with graph.graph.inserting_before(unknown):
            unknown.replace_all_uses_with(graph.graph.create_node("get_attr", target), propagate_meta=True)
        graph.graph.erase_node(unknown)
    return graph


def decomposed(program: ExportedProgram, settings: CompilationSettings) -> GraphModule:
    """The first steps of `torch_tensorrt.dynamo.compile`."""
    return (
        lowering.pre_export_lowering(program, settings).run_decompositions(decompositions(settings)).module()
    )


def _support(takes: Callable[[Node], bool]) -> Any:
    return create_op_support(lambda _, node: node.op == "get_attr" or (is_op(node) and takes(node)))


def fast_partition(
    graph: GraphModule, takes: Callable[[Node], bool], smallest: int
) -> list[tuple[bool, Collection[Node]]] | None:
    """Runs of nodes in running order, each with whether it is an engine's. None if it gives up."""
    whole = all(takes(node) for node in graph.graph.nodes if is_op(node))
    partitioner = _adjacency_partitioner.TRTPartitioner(
        graph, _support(takes), min_block_size=smallest, skip_fusion=whole
    )
    try:
        runs = partitioner.remove_small_acc_subgraphs(partitioner.put_nodes_into_subgraphs())
    except FxNetSplitterInternalError:
        return None
    return [(run.is_acc, run.nodes) for run in runs]


def global_partition(
    graph: GraphModule, takes: Callable[[Node], bool], smallest: int
) -> dict[int, Collection[Node]]:
    partitioner = _global_partitioner.TRTPartitioner(graph, _support(takes), min_block_size=smallest)
    return dict(enumerate(group.nodes for group in partitioner.propose_partitions() if group.nodes))


def _spec(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), dtype._from(tensor.dtype).to(torch.dtype))


def _in_tensorrt(kind: torch.dtype) -> Any:
    return dtype._from(kind).to(tensorrt.DataType)


def _varies(node: Node) -> bool:
    return any(isinstance(size, Size) for size in TensorSpec.of(node).shape)


class _Interpreter(TRTInterpreter):
    """Holds each converter to the sizes and dtype of its node, and gives each output a tensor of its own."""

    def __init__(
        self, segment: GraphModule, settings: CompilationSettings, ranges: SizeRanges | None
    ) -> None:
        dtypes = [node.meta["val"].dtype for node in results(segment)]
        super().__init__(segment, [], output_dtypes=dtypes, compilation_settings=settings)
        self.sizes = SizeLayers(self.builder, self.ctx.net, ranges)

    def _layers_for(self, node: Node) -> Any:
        if node.op == "placeholder":
            spec = TensorSpec.of(node)
            return self.sizes.add_input(node.name, _in_tensorrt(spec.dtype), spec.shape)
        if is_size(node):
            self.const_mapping[node.name] = (1,), "int32"  # its log looks up every constant
            size = frozen(node.meta["val"])
            return self.sizes.size(size) if isinstance(size, Size) else size
        if node.target is aten.slice.Tensor and (_varies(node) or _varies(node.all_input_nodes[0])):
            return self._sliced(node)
        if node.target is aten.scalar_tensor.default and node.all_input_nodes:
            number = get_trt_tensor(self.ctx, self.env[node.all_input_nodes[0]], node.name)
            return self.ctx.net.add_cast(number, _in_tensorrt(node.meta["val"].dtype)).get_output(0)
        return super().run_node(node)

    def _sliced(self, node: Node) -> Any:
        """The converter clamps no bound to a symbolic size, and counts a symbolic one from the wrong end."""
        whole = node.all_input_nodes[0]
        rank, dim, start = whole.meta["val"].dim(), argument(node, "dim"), argument(node, "start") or 0
        length = whole.meta["val"].shape[dim]
        start = start.meta["val"] if isinstance(start, Node) else start
        starts, steps = [0] * rank, [1] * rank
        starts[dim] = frozen(torch.sym_max(start + length, 0) if start < 0 else start)
        steps[dim] = argument(node, "step")
        source = get_trt_tensor(self.ctx, self.env[whole], f"{node.name}_whole")
        layer = self.ctx.net.add_slice(source, [0] * rank, [1] * rank, steps)
        layer.set_input(1, self.sizes.shape(starts))
        layer.set_input(2, self.sizes.shape(TensorSpec.of(node).shape))
        return layer.get_output(0)

    def run_node(self, node: Node) -> Any:
        try:
            made = self._layers_for(node)
            if is_op(node) and isinstance(node.meta.get("val"), torch.Tensor):
                if made is None:
                    raise ValueError("its converter leaves out a result that the graph uses")
                return self._conformed(made, TensorSpec.of(node))
            return made
        except Exception as error:
            raise BuildError(summarise(error), node.name) from error

    def _conformed(self, made: Any, wanted: TensorSpec, is_output: bool = False) -> Any:
        """An output is reshaped to the graph's symbolic sizes, so that the builder checks them."""
        if not isinstance(made, tensorrt.ITensor):
            return made
        given = _spec(made)
        integers = given.dtype in _INTEGERS and wanted.dtype in _INTEGERS
        shape = unknown_as_varying(wanted.shape)
        extents = ([size for size in each if size != 1] for each in (given.shape, shape))
        sized = VARYING not in (*given.shape, *shape)
        if (sized and next(extents) != next(extents)) or not (given.dtype is wanted.dtype or integers):
            raise ValueError(f"its converter gives {given} in place of {wanted}")
        if given.shape != shape or (is_output and VARYING in shape):
            # A 0-d result tends to come back as (1,), and a size that was computed comes back unknown.
            layer = self.ctx.net.add_shuffle(made)
            if VARYING in shape:
                layer.set_input(1, self.sizes.shape(wanted.shape))
            else:
                layer.reshape_dims = shape
            made = layer.get_output(0)
        if given.dtype is not wanted.dtype:
            made = self.ctx.net.add_cast(made, _in_tensorrt(wanted.dtype)).get_output(0)
        return made

    def output(self, target: str, args: Any, kwargs: Any) -> Any:
        def own(made: Any, node: Node) -> Any:
            if not isinstance(made, tensorrt.ITensor):
                made = get_trt_tensor(self.ctx, made, f"{node.name}_output")
            made = self._conformed(made, TensorSpec.of(node), is_output=True)
            return self.ctx.net.add_identity(made).get_output(0)

        owned = tuple(own(*pair) for pair in zip(args[0], results(self.module), strict=True))
        return super().output(target, (owned,), kwargs)


def build(segment: GraphModule, given: Mapping[str, Any], ranges: SizeRanges | None = None) -> Plan:
    """Its interpreter's `run`, up to where that loads the engine onto a GPU."""
    given = dict(given)
    name, checks = given.pop("name", None), given.pop("checks", ({}, ()))
    settings = compilation_settings(given)
    with configured(settings), _logged_errors() as errors, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        interpreter = _Interpreter(segment, settings, ranges)
        interpreter.extra_traceback = False
        try:
            interpreter._construct_trt_network_def()
        except BuildError as error:
            # A layer that TensorRT refuses shows in Python only as a tensor without a shape.
            raise BuildError(errors[0] if errors else str(error), error.node) from error
        network, config = interpreter.ctx.net, interpreter._populate_trt_builder_config()
        network.name = name or network.name
        sizes = interpreter.sizes
        sizes.require(*checks)
        takes = [network.get_input(index) for index in range(network.num_inputs)]
        varying = [end.name for end in takes if VARYING in tuple(end.shape)]
        if varying:
            config.add_optimization_profile(sizes.profile)
        timings = settings.timing_cache_path if is_private(Path(settings.timing_cache_path).parent) else ""
        interpreter._create_timing_cache(config, timings)
        blob = interpreter.builder.build_serialized_network(network, config)
        if timings:
            interpreter._save_timing_cache(config, timings)
    if blob is None:
        raise BuildError(errors[0] if errors else "the builder gave no engine and no reason")
    gives = [network.get_output(index) for index in range(network.num_outputs)]
    used = {**given, "disable_tf32": not config.get_flag(tensorrt.BuilderFlag.TF32)}
    inputs = {
        end.name: TensorSpec(sizes.shape_of_input(end), _spec(end).dtype)
        for end in takes
        if end.name not in sizes.carriers
    }
    outputs = {end.name: _with_formulas(end, node) for end, node in zip(gives, results(segment), strict=True)}
    profile = {name: sizes.profile_of(name) for name in varying}
    device = results(segment)[0].meta["val"].device
    return Plan(bytes(blob), inputs, outputs, used, sizes.carriers, ranges, profile, device)


def _with_formulas(output: Any, node: Node) -> TensorSpec:
    """TensorRT has no formula for an output's varying size. It was reshaped to the graph's."""
    given, wanted = _spec(output), TensorSpec.of(node)
    return TensorSpec(wanted.shape, given.dtype) if given.shape == unknown_as_varying(wanted.shape) else given


def load(plan: Plan) -> Callable[..., Any]:
    """Needs a GPU."""
    settings = compilation_settings(plan.settings)
    return TorchTensorRTModule(plan.blob, [*plan.inputs, *plan.formulas], [*plan.outputs], settings=settings)
