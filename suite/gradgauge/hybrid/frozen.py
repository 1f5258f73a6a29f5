"""One gradient-free stretch, built when it first runs, with its weights inside the engine."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from gradgauge.base.compat import autocast_active, example_value, is_transformed, is_weight, memory_of
from gradgauge.base.objects.generators import same_draws
from gradgauge.engines import Built, Engine
from gradgauge.engines.segmented.blocks import Piece
from gradgauge.engines.segmented.chain import Run
from gradgauge.engines.segmented.layout import is_dense
from gradgauge.errors import summarise
from gradgauge.hybrid.first_run import check_first_run
from gradgauge.hybrid.weight_guard import WeightGuard


@dataclass(frozen=True)
class _Ready:
    """The engine takes the inputs at the positions `free`. The others are built in, and watched."""

    built: Built
    free: tuple[int, ...]
    watches: dict[int, WeightGuard]


class Frozen:
    """Called with the stretch's inputs as a list.

    Attributes:
        engine_runs: How many calls ran at least one op in the engine.
        builds: How often it was built.
        reason: Why the last call ran wholly in PyTorch, if it did.
    """

    def __init__(self, piece: Piece, engine: Engine, in_pytorch: Run) -> None:
        self._in_pytorch = in_pytorch
        self.engine_runs = self.builds = 0
        self.reason: str | None = None
        self._graph = piece.graph
        self._engine = engine
        self._strides = [
            example_value(node).stride() if is_dense(example_value(node)) else None for node in piece.outputs
        ]
        self._weights = {
            at
            for at, node in enumerate(piece.inputs)
            if is_weight(node) and not example_value(node).requires_grad
        }
        self._program: ExportedProgram | None = None
        self._untraceable: str | None = None
        self._written: list[int] = []
        self._ready: _Ready | None = None

    @property
    def in_torch(self) -> tuple[str, ...]:
        return self._ready.built.in_torch if self._ready else ()

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        self.reason = self._obstacle(inputs)
        if self.reason:
            return self._in_pytorch(inputs)
        with torch.no_grad():
            ready = self._current(inputs)
            made = ready.built.run([inputs[at] for at in ready.free])
            for at, value in zip(self._written, made, strict=False):
                inputs[at].copy_(value)
        self.engine_runs += getattr(ready.built, "in_engine", 1) > 0
        return [_laid_out(*pair) for pair in zip(made[len(self._written) :], self._strides, strict=True)]

    def _obstacle(self, inputs: Sequence[Tensor]) -> str | None:
        if autocast_active():
            return "autocast is on"
        if any(map(is_transformed, inputs)):
            return "inside a torch.func transform"
        if self._program is None and self._untraceable is None:
            self._trace(inputs)
        if any(inputs[at].requires_grad for at in self._written):
            return "changes a tensor that requires grad"
        if self._written and len(set(map(memory_of, inputs))) < len(inputs):
            return "changes inputs that share memory"
        return self._untraceable

    def _trace(self, inputs: Sequence[Tensor]) -> None:
        try:
            # Export trips over a deprecation of its own.
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                program = torch.export.export(self._graph, tuple(x.detach() for x in inputs), strict=False)
                self._program = program.run_decompositions({})
        except Exception as error:
            self._untraceable = f"cannot be traced: {summarise(error)}"
            return
        signature = self._program.graph_signature
        names = [spec.arg.name for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
        writes = (spec for spec in signature.output_specs if spec.kind is OutputKind.USER_INPUT_MUTATION)
        self._written = [names.index(spec.target) for spec in writes]
        self._weights.difference_update(self._written)

    def _current(self, inputs: Sequence[Tensor]) -> _Ready:
        if self._ready is not None:
            changed = {at for at, watch in self._ready.watches.items() if not watch.still_holds(inputs[at])}
            if not changed:
                return self._ready
            # What changed once may change on every step, as an averaged teacher does. It becomes an input.
            self._weights -= changed
        assert self._program is not None
        watches = {at: WeightGuard(inputs[at]) for at in self._weights}
        free = tuple(at for at in range(len(inputs)) if at not in watches)
        examples = [watches[at].value if at in watches else x.detach() for at, x in enumerate(inputs)]
        graph = _flat(self._program, examples, free)
        built = self._engine.build(graph, [examples[at] for at in free])
        with same_draws(examples):
            made = built.run([examples[at] for at in free])
        check_first_run(self._engine, self._program.graph_module, _arguments(self._program, examples), made)
        self._ready = _Ready(built, free, watches)
        self.builds += 1
        return self._ready


def _arguments(program: ExportedProgram, inputs: Sequence[Tensor]) -> list[Any]:
    """What the program's graph takes: these inputs, among the constants that export lifted."""
    held, given = {**program.state_dict, **program.constants}, iter(inputs)
    specs = program.graph_signature.input_specs
    return [next(given) if spec.kind is InputKind.USER_INPUT else held[str(spec.target)] for spec in specs]


def _flat(program: ExportedProgram, inputs: Sequence[Tensor], free: Collection[int]) -> GraphModule:
    """The program as an ATen graph of the free inputs, which gives what it writes and then its outputs."""

    def run(*given: Tensor) -> Any:
        chosen = dict(zip(free, given, strict=True))
        args = _arguments(program, [chosen.get(at, x) for at, x in enumerate(inputs)])
        return tuple(Interpreter(program.graph_module).run(*args))

    with preserve_node_meta():
        return make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(*(inputs[at] for at in free))


def _laid_out(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """With eager's strides, which a later `view` may count on."""
    if strides is None or tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
