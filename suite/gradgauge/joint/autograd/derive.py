"""Cutting graph functions from a joint graph.

The fake autograd graph of the forward stays alive, so each further derivative is traced by real
autograd, when first asked for, without running the user's forward again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradgauge.base import compat
from gradgauge.base.objects import holders
from gradgauge.base.objects.generators import unshared
from gradgauge.base.objects.graph import Edge, edges_of, edges_under, leaf_ids
from gradgauge.base.objects.swapping import showing
from gradgauge.engines import find_engine
from gradgauge.engines.symbols import Sizes, all_of
from gradgauge.joint.autograd import partitioner
from gradgauge.joint.autograd.executable import LOCK, BuildCache
from gradgauge.joint.autograd.function import BackwardKey, GraphFunction
from gradgauge.joint.autograd.guard import Changes
from gradgauge.joint.ir.linearity import nonlinear_steps
from gradgauge.joint.ir.lines import SourceLine, Stopped, as_refusal
from gradgauge.joint.ir.program import Assert, Scalar
from gradgauge.joint.ir.sizes import Order, ShapeGuard, order_of, with_layout
from gradgauge.joint.record.hooks import MovedHook, unless_undefined
from gradgauge.joint.record.recorder import Recorder
from gradgauge.joint.record.substitutes import eager_keeps


@dataclass(frozen=True)
class GradLeaf:
    """A fake tensor on which a gradient arrives, the number of its value, and its group.

    A result of the forward that is no leaf has an `edge` and no group.
    """

    leaf: Tensor
    number: int
    group: int
    edge: Edge | None = None
    hooked: bool = False


@dataclass(frozen=True)
class TracedGraph:
    """A traced graph function, before it is cut.

    Attributes:
        inputs: The values that it is given besides its parent's.
        outputs: The fake results, in the fake autograd graph. `numbers` are their values.
        forced: The values that it computes even if nothing reads them, such as its random draws.
        asserts: As in `Findings`.
        kept: The outputs that are also sources, each with the number that stands for it there.
    """

    inputs: list[int]
    sources: list[GradLeaf]
    outputs: list[Tensor]
    numbers: list[int]
    forced: list[int]
    asserts: dict[int, SourceLine | None]
    orders: Sequence[Order] = ()
    answers: list[int] | None = None
    backwards: dict[BackwardKey, "TracedGraph"] = field(default_factory=dict)
    kept: dict[int, int] = field(default_factory=dict)

    @cached_property
    def reached(self) -> list[GradLeaf]:
        edges = edges_under(edges_of(self.outputs))
        leaves = {*map(id, self.outputs), *leaf_ids(edges)}
        return [
            source
            for source in self.sources
            if (
                source.edge in edges
                if source.edge
                else id(source.leaf) in leaves and source.leaf.requires_grad
            )
        ]

    def groups(self) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for place, source in enumerate(self.reached):
            if not source.edge:
                found.setdefault(source.group, []).append(place)
        return list(found.values())

    def ungroup(self) -> None:
        """A backward then gives just the gradients that it is asked for."""
        for sources in (self.sources, self.reached):
            sources[:] = [replace(source, group=source.number) for source in sources]

    def default_request(self) -> BackwardKey:
        cotangents = tuple(False if output.requires_grad else None for output in self.outputs)
        return BackwardKey(cotangents, (True,) * len(self.groups()), create_graph=False)


@dataclass
class Deriver:
    """Traces and cuts the derivatives of one forward.

    Attributes:
        python_state: Puts the function's state back as the forward left it, for backwards written in Python.
        results: The edge of each of the forward's results that a higher derivative may pass, by its place.
        python_backward: Whether the backward runs any of the model's Python code. torch's own is linear.
        read_holders: Where the traced code finds what that code reads, by the holder's place in a call.
    """

    recorder: Recorder
    build_cache: BuildCache
    examples: Sizes
    python_state: Callable[[], AbstractContextManager[object]]
    transformed: bool
    moved_hooks: Sequence[MovedHook]
    sizes: ShapeGuard = field(default_factory=ShapeGuard)
    results: dict[int, Edge] = field(default_factory=dict)
    python_backward: bool = False
    read_holders: dict[int, Any] = field(default_factory=dict)

    def holds(self) -> str:
        return " and ".join([all_of(compat.assumptions(self.recorder.mode)), *self.recorder.found.guards])

    def default_backward(self, traced: TracedGraph) -> TracedGraph | None:
        """The backward of every output. If it cannot be traced, whoever asks for it will hear why."""
        if traced.reached:
            with suppress(Exception):
                return self.backward(traced, traced.default_request())
        return None

    def backward(self, traced: TracedGraph, request: BackwardKey) -> TracedGraph:
        if request in traced.backwards:
            return traced.backwards[request]
        recorder, sources = self.recorder, traced.reached
        recorder.derivative += 1
        wanted = [group for group, on in zip(traced.groups(), request.groups, strict=True) if on]
        places = sorted([*(n for group in wanted for n in group), *request.cuts])
        targets: Any = [GradientEdge(*edge) if (edge := sources[n].edge) else sources[n].leaf for n in places]
        pairs = [
            (y, flag) for y, flag in zip(traced.outputs, request.cotangents, strict=True) if flag is not None
        ]
        cotangents = [recorder.new_input(y.shape, None, y).requires_grad_(flag) for y, flag in pairs]
        inputs = [recorder.value(cotangent).number for cotangent in cotangents]
        drawn, asserted = len(recorder.joint_graph.drawn), len(recorder.found.asserts)
        with self.python_state(), compat.no_autocast(), recorder.recording(), ExitStack() as stack:
            cut_edges = [edge for place in request.cuts if (edge := sources[place].edge)]
            for node, number in cut_edges:
                stack.enter_context(node.register_prehook(partial(_without, number)))
            # A higher derivative reaches a saved tensor inside the graph, where its deferred hook is not.
            for (node, number), hook in self.moved_hooks if traced.answers is not None else ():
                if (node, number) not in cut_edges:
                    stack.enter_context(node.register_prehook(partial(_hooked, hook, number)))
            gradients = torch.autograd.grad(
                [y for y, _ in pairs],
                targets,
                cotangents,
                retain_graph=True,
                create_graph=request.create_graph,
                allow_unused=True,
            )
        found = {place: y for place, y in zip(places, gradients, strict=True) if y is not None}
        group = 1 + max(source.group for source in traced.sources)
        traced.backwards[request] = TracedGraph(
            inputs,
            [
                *traced.sources,
                *(GradLeaf(leaf, n, group) for leaf, n in zip(cotangents, inputs, strict=True)),
            ],
            [y if request.create_graph else recorder.detached(y) for y in found.values()],
            [recorder.value(y).number for y in found.values()],
            [value.number for value in recorder.joint_graph.drawn[drawn:]],
            dict(recorder.found.asserts[asserted:]),
            [order_of(sources[place].leaf) for place in found],
            list(found),
        )
        return traced.backwards[request]

    def cut(self, traced: TracedGraph, inherited: Sequence[int] = ()) -> GraphFunction:
        joint_graph, given = self.recorder.joint_graph, [*inherited, *traced.inputs]
        saved = sorted({*traced.forced, *self._activations(traced, set(given))})
        outputs = [*traced.numbers, *(number for number in saved if not self._serves(traced, number))]
        # torch's own backwards use the indices that the forward has checked.
        asserts = traced.asserts if traced.answers is None or self.python_backward else {}
        program, numbers = joint_graph.cut([*outputs, *asserts], set(given), traced.orders)
        program = replace(program, asserts=tuple(map(Assert, count(len(outputs)), asserts.values())))
        fed = numbers[: len(program.inputs)]
        constants = [
            number for number in fed if number in self.recorder.found.constants and number not in given
        ]
        values = [*given, *constants, *traced.kept.values()]
        places = {number: place for place, number in enumerate(values)}
        saved_at = {number: place for place, number in enumerate(outputs)}
        return GraphFunction(
            self.build_cache.executable(program, len(traced.numbers)),
            feed=[places[number] for number in fed],
            constants=[_dense(self.recorder.found.constants[number]) for number in constants],
            differentiable=[output.requires_grad for output in traced.outputs],
            saved=[saved_at[number] for number in saved],
            wrt=[places[source.number] for source in traced.reached],
            groups=traced.groups(),
            answers=traced.answers,
            transformed=self.transformed,
            derive=partial(self._derive, traced, [*values, *saved]),
            kept=list(traced.kept),
            results=[place for place, source in enumerate(traced.reached) if source.edge],
            hooked=[place for place, source in enumerate(traced.reached) if source.hooked],
        )

    def _serves(self, traced: TracedGraph, number: int) -> bool:
        """Whether an output can be the saved value too.

        Not one that eager would not have saved, for the caller may then change it in place.
        """
        if traced.numbers.count(number) != 1 or self.transformed:
            return False
        place = traced.numbers.index(number)
        saves_result = eager_keeps(traced.outputs[place])
        return saves_result and traced.orders[place] == order_of(
            self.recorder.joint_graph.values[number].fake
        )

    def _activations(self, traced: TracedGraph, given: set[int]) -> set[int]:
        backward = self.default_backward(traced)
        if backward is None:
            return set()
        forward = [*traced.numbers, *traced.forced]
        if self.build_cache.engine.fuses and not self.transformed:
            joint_graph, cotangents = self.recorder.joint_graph, backward.inputs
            return partitioner.fewest_bytes(
                joint_graph, forward, backward.numbers, given, cotangents, self.examples
            )
        return partitioner.as_eager_saves(self.recorder.joint_graph, forward, backward.numbers, given)

    @contextmanager
    def _changed_python_state(self, changes: Changes) -> Iterator[None]:
        with self.python_state():
            places, contents = [self.read_holders[place] for place in changes], []
            for holder, now in zip(places, changes.values(), strict=True):
                is_keyed = isinstance(holder, dict | holders.Fields)
                contents.append(
                    list({**dict(holders.items(holder)), **dict(now)}.items()) if is_keyed else now
                )
            with showing(places, contents):
                yield

    def _derive(
        self,
        traced: TracedGraph,
        inherited: Sequence[int],
        request: BackwardKey,
        changes: Changes | None = None,
    ) -> GraphFunction:
        """With `changes` to the Python state, the backward is traced for one use, and is not built."""
        deriver = self
        if changes:
            traced = replace(traced, backwards={})
            deriver = replace(
                self,
                python_state=partial(self._changed_python_state, changes),
                build_cache=BuildCache(find_engine("eager")),
            )
        with LOCK, compat.isolated(), unshared():
            try:
                function = deriver.cut(backward := deriver.backward(traced, request), inherited)
            except Stopped as stopped:
                raise stopped.args[0] from None
            except Exception as error:
                if compat.is_second_backward(error) or compat.lacks_derivative(error):
                    raise  # as eager would
                raise as_refusal(error) from error
            finally:
                self.sizes.holds = self.holds()
            function.holds = "True" if self.sizes.holds == self.sizes.at_first else self.sizes.holds
        if self.python_backward:
            function.nonlinear = nonlinear_steps(self.recorder.joint_graph, backward.numbers, backward.inputs)
        if traced.answers is not None:
            seeded = [
                y for y, flag in zip(traced.outputs, request.cotangents, strict=True) if flag is not None
            ]
            passed = edges_under(edges_of(seeded)).keys() - {
                traced.reached[place].edge for place in request.cuts
            }
            function.passed = [place for place, edge in self.results.items() if edge in passed]
        return function


def _without(number: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if place == number else gradient for place, gradient in enumerate(gradients))


def _hooked(hook: Any, number: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    new = unless_undefined(hook, gradients[number])
    return gradients if new is None else (*gradients[:number], new, *gradients[number + 1 :])


def _dense(tensor: Tensor | Scalar) -> Tensor | Scalar:
    return tensor if isinstance(tensor, Scalar) else with_layout(tensor, order_of(tensor))
