"""The graphs that an engine would be given, for tools that look at them without building."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from gradgauge.engines import Engine, find_engine
from gradgauge.joint.agreement import Replay
from gradgauge.joint.dispatcher import Dispatcher
from gradgauge.joint.executable import Executable, Workshop
from gradgauge.joint.lines import refusal
from gradgauge.joint.lowering import lower
from gradgauge.joint.rehearsal import cotangent
from gradgauge.joint.sizes import laid_out
from gradgauge.joint.stage import Stage
from gradgauge.joint.trace import OtherBranch

Runner = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Graph:
    """A graph as `Engine.build` takes it, with fixed sizes.

    Each op's node has `meta["line"]` (`model.py:12`) and `meta["stack_trace"]` where a line is known;
    a backward op has those of the forward op that it differentiates. Each placeholder has
    `meta["name"]` and `meta["requires_grad"]`, as below.

    Attributes:
        inputs: A real, detached example for each placeholder.
        names: Each placeholder's name as the user knows it (`net.0.weight`, `data.positions`);
            None for a constant, a saved value or a cotangent.
        requires_grad: For each placeholder, whether a gradient is taken for it. All False in a backward.
        differentiable: For each output, whether it requires grad. The function's own results come
            first; values saved for the backward count as False.
        gradients: In a backward, the name of the tensor that each output is the gradient of.
    """

    module: GraphModule
    inputs: tuple[Tensor, ...]
    names: tuple[str | None, ...]
    requires_grad: tuple[bool, ...]
    differentiable: tuple[bool, ...]
    gradients: tuple[str, ...] = ()


@dataclass(frozen=True)
class JointGraphs:
    """The graphs of one call.

    Attributes:
        backward: From a cotangent for every differentiable result to every gradient. None if no
            result requires grad, or if eager has no such backward either.
        bind: Takes anything that is called as `forward.module` is, and gives a callable with the
            function's own signature and results, which carry no gradient. It reads the current
            weights, and refuses a call that the graph does not fit.
    """

    forward: Graph
    backward: Graph | None
    bind: Callable[[Runner], Callable[..., Any]]


def joint_graphs(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    engine: str | Engine = "eager",
) -> JointGraphs:
    """Trace and check a call as `compile` does, with the engine's decompositions, and build nothing.

    The engine need not be available, and the function's state is left as it was.
    """
    dispatcher = Dispatcher(fn, Workshop(find_engine(engine)), dynamic=False)
    call, plan = dispatcher.new_plan(tuple(args), dict(kwargs or {}))
    trace, stage = plan.trace, plan.trace.stage
    given, _ = trace.inputs([tensor.detach() for tensor in call.tensors], plan)
    values = [tensor.detach() for tensor in (*given, *stage.constants)]
    forward, backward = _graph(stage, values, trace.names), None
    try:
        derived = stage.backward(stage.default_request()) if stage.wrt else None
    except RuntimeError:
        derived = None
    if derived:
        program = stage.executable.program
        made = list(map(laid_out, Replay(program, forward.inputs, {}).run(), program.orders))
        tangents = [cotangent(made[n], n) for n, flag in enumerate(stage.differentiable) if flag]
        values = [*values, *(made[place] for place in stage.saved), *tangents, *derived.constants]
        names = tuple(trace.names[stage.wrt[place]] for place in derived.answers or ())
        backward = replace(_graph(derived, values, trace.names), gradients=names)
    traced_for = dispatcher.look(tuple(args), dict(kwargs or {}))

    def bind(runner: Runner) -> Callable[..., Any]:
        inert = [False] * len(stage.differentiable)
        bound = replace(
            trace, stage=replace(stage, executable=_Lent(stage, runner), differentiable=inert), thawed=()
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            state, call, key = dispatcher.look(args, kwargs)
            kinds = [
                replace(kind, requires_grad=traced.requires_grad, is_leaf=traced.is_leaf)
                for kind, traced in zip(dispatcher.kinds(call), trace.kinds, strict=False)
            ]
            same = state.family is traced_for[0].family and key[1] == traced_for[2][1]
            try:
                if same and (fitted := bound.plan(call.tensors, kinds)):
                    return bound.run(call, fitted)
            except OtherBranch:
                pass
            raise refusal("this call differs from the one that the graph was traced for", "Trace it anew")

        return run

    return JointGraphs(forward, backward, bind)


class _Lent(Executable):
    def __init__(self, stage: Stage, runner: Runner) -> None:
        super().__init__(stage.executable.program, stage.executable.visible, stage.executable.workshop)
        self._runner = runner

    def __call__(self, inputs: list[Tensor], sizes: Any) -> list[Tensor]:
        with torch.no_grad():
            return list(
                map(laid_out, self._runner(*(tensor.detach() for tensor in inputs)), self.program.orders)
            )


def _graph(stage: Stage, values: Sequence[Tensor], names: Sequence[str]) -> Graph:
    program = stage.executable.program
    graph = Graph(
        lower(program, {}, symbolic=False).graph,
        tuple(values[place] for place in stage.feed),
        tuple(names[place] if place < len(names) else None for place in stage.feed),
        tuple(place in stage.wrt for place in stage.feed),
        (*stage.differentiable, *[False] * (len(program.outputs) - len(stage.differentiable))),
    )
    nodes = graph.module.graph.find_nodes(op="placeholder")
    for node, name, flag in zip(nodes, graph.names, graph.requires_grad, strict=True):
        node.meta.update(name=name, requires_grad=flag)
    return graph
