"""A traced call, and how it is run in place of the Python function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from gradgauge.base.objects import holders
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.overlaps import shares_an_array
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.base.util.devices import is_capturing
from gradgauge.engines.symbols import Sizes
from gradgauge.joint.autograd.executable import OP_BY_OP
from gradgauge.joint.autograd.function import GraphFunction
from gradgauge.joint.autograd.guard import GUARD, BackwardGuard
from gradgauge.joint.call import CallInputs
from gradgauge.joint.epilogue.actions import (
    Action,
    Effect,
    Frame,
    GuardBackward,
    Join,
    Store,
    UntrackedWrites,
    Write,
)
from gradgauge.joint.guards import Guards, OtherBranch
from gradgauge.joint.guards.inputs import Independent
from gradgauge.joint.guards.tensors import TensorGuard
from gradgauge.joint.ir.agreement import generators
from gradgauge.joint.ir.lines import Refusal, refusal
from gradgauge.joint.ir.program import Instruction, Program
from gradgauge.joint.ir.prologue import DefinedSize, EagerPrologue
from gradgauge.joint.ir.sizes import is_laid_out, laid_out


@dataclass(frozen=True)
class Prologue:
    """What comes before the graph.

    Attributes:
        thawed: Inputs that the function makes require grad.
        preserved: Written inputs whose old values a backward may read.
        steps: These add values and sizes that depend on the data.
    """

    thawed: Sequence[int]
    preserved: Sequence[int]
    steps: Sequence[EagerPrologue | DefinedSize]


@dataclass(frozen=True)
class BoundTrace:
    """A trace, fitted to tensors of known sizes. `copied` are those that it needs denser than they are."""

    trace: "Trace"
    sizes: Sizes
    copied: Sequence[int]
    holds: str
    op_by_op: bool = False


class Check(Protocol):
    """Compares a call with the Python code. `program` is the trace's forward and backward."""

    @property
    def program(self) -> Program: ...

    def constants_of(self, step: Instruction) -> list[Any]: ...

    def difference(self, call: CallInputs, guards: Sequence[TensorGuard], plan: BoundTrace) -> str | None: ...


@dataclass(eq=False)
class Trace:
    """The graph changes nothing, so a call can be given up until its epilogue begins."""

    guards: Guards
    prologue: Prologue
    graph: GraphFunction
    epilogue: tuple[Action, ...]
    check: Check | None = None

    def __post_init__(self) -> None:
        actions = self.epilogue
        self.stored = [place for x in actions if isinstance(x, Store) for place, _ in x.contents]
        self.writes = [x for x in actions if isinstance(x, Write)]
        self.writes += [write for x in actions if isinstance(x, UntrackedWrites) for write in x.writes]
        self._writes_an_array = self.guards.writes_arrays or any(
            isinstance(x, Effect) and x.writes_an_array for x in actions
        )
        self._guards_backward = any(isinstance(x, GuardBackward) for x in actions)
        self._adds_sizes = bool(self.prologue.steps or self.guards.numbers)
        may_raise = self.guards.checks or self.guards.has_handler or self.graph.executable.program.asserts
        self._reads_data = bool(self.guards.conditions or may_raise)

    def without_gradients(self) -> "Trace":
        return Trace(
            replace(self.guards, inputs=[x for x in self.guards.inputs if not isinstance(x, Independent)]),
            replace(self.prologue, thawed=()),
            self.graph.without_gradients(),
            tuple(action for action in self.epilogue if not isinstance(action, Join)),
        )

    def plan(
        self, tensors: Sequence[Tensor], guards: Sequence[TensorGuard], op_by_op: bool = False
    ) -> BoundTrace | None:
        sizes = self.guards.sizes_of(guards)
        if sizes is None or not (op_by_op or self.guards.admits(sizes, are_all=not self._adds_sizes)):
            return None
        loose = [n for n, tensor in enumerate(tensors) if not is_laid_out(tensor, guards[n].order)]
        return BoundTrace(
            self, sizes, [] if self.graph.transformed else loose, self.guards.shapes.holds, op_by_op
        )

    def run(self, call: CallInputs, plan: BoundTrace, give_up: Callable[[Refusal], None]) -> Any:
        """`give_up` hears of a refusal that comes in the backward."""
        for guard in self.guards.inputs:
            guard.require(call.tensors, self.guards.names, plan.copied)
        if self._writes_an_array or (self.writes and call.arrays):
            self._require_arrays_apart(call)
        sizes: Any = {**plan.sizes, GUARD: BackwardGuard(give_up)} if self._guards_backward else plan.sizes
        held = [holders.items(call.holders[place]) for place in self.stored] if self.stored else ()
        forward = self._attempt if self._reads_data or self._adds_sizes or plan.op_by_op else self._forward
        values, sizes, made = forward(call, plan, sizes)
        slots = [slot.value for slot in call.slots] if call.state.slots or call.arguments.slots else ()
        objects = call.state.objects, call.arguments.objects, slots
        frame = Frame(list(made), objects, sizes, {}, call, self.graph, values, made, held, {})
        for action in self.epilogue:
            action.run(frame)
        return frame.result

    def applies(self, call: CallInputs, plan: BoundTrace) -> bool:
        """Whether the data and the changing numbers take the traced path. It changes nothing."""
        if not (self._reads_data or self._adds_sizes):
            return True
        try:
            with same_draws(call.tensors), torch.no_grad():
                values, sizes = self.inputs(call.detached(), plan, plan.sizes)
                if self._reads_data:
                    self.guards.require_conditions(self.graph.apply([x.detach() for x in values], sizes))
        except (OtherBranch, RuntimeError, IndexError):
            return False
        return True

    def inputs(self, call: CallInputs, plan: BoundTrace, sizes: Sizes) -> tuple[list[Tensor], Sizes]:
        """Run the prologue, for what the graph is given."""
        values, prologue = list(call.tensors), self.prologue
        for place in prologue.thawed:
            values[place].requires_grad_(True)
        if plan.copied or prologue.preserved:
            with torch.enable_grad():
                for place in {*plan.copied, *prologue.preserved}:
                    values[place] = laid_out(values[place], self.guards.tensors[place].order)
        if self._adds_sizes or plan.op_by_op:
            sizes = self.extend(values, call, sizes, plan.op_by_op)
        return values, sizes

    def extend(self, values: list[Tensor], call: CallInputs, given: Sizes, op_by_op: bool = False) -> Sizes:
        """Add the results of the prologue's steps to `values`, and give all sizes and numbers."""
        sizes = {**given, **call.numbers()} if self.guards.numbers else dict(given)
        for step in self.prologue.steps:
            if not step.extend(values, sizes, 0 if op_by_op else 2):
                raise OtherBranch(step.line)
        self.guards.require_sizes(sizes, op_by_op, self.prologue.steps)
        return {**sizes, OP_BY_OP: True} if op_by_op else sizes

    def _require_arrays_apart(self, call: CallInputs) -> None:
        """After `t = from_numpy(a)`, a write to one changes the other, but a trace writes only at its end."""
        written = [call.tensors[write.input] for write in self.writes]
        if shares_an_array([*call.tensors, *call.arrays] if self._writes_an_array else written, call.arrays):
            cause = "it writes in place, and a NumPy array shares memory with a tensor or another array"
            raise refusal(cause, "Copy the array")

    def _forward(self, call: CallInputs, plan: BoundTrace, sizes: Sizes) -> tuple[list[Tensor], Sizes, Any]:
        """With stages, the epilogue joins the outputs to autograd."""
        values, sizes = self.inputs(call, plan, sizes)
        if not self.graph.stages:
            return values, sizes, self.graph.apply(values, sizes)
        values += self.graph.constants_at(sizes)
        with torch.no_grad():
            return values, sizes, self.graph.run(values, sizes)

    def _attempt(self, call: CallInputs, plan: BoundTrace, sizes: Sizes) -> tuple[list[Tensor], Sizes, Any]:
        """A forward that may turn out not to apply, and is then undone."""
        draws = self.graph.executable.program.draws and not is_capturing()
        if draws and (branches := self.guards.branches) and others_run_user_code():
            cause = "it draws random numbers and branches on its data, beside another thread"
            raise refusal(cause, "Use torch.where in place of the branch", branches[0].line)
        drawing = generators(call.tensors) if draws else []
        states = [generator.get_state() for generator in drawing]
        try:
            found = self._forward(call, plan, sizes)
            self.guards.require_conditions(found[2])
            return found
        except (OtherBranch, RuntimeError, IndexError, ArithmeticError) as error:
            # An op may reject data that its branch was written to keep from it.
            if drawing and not others_run_user_code():  # who would draw the same numbers twice
                for generator, state in zip(drawing, states, strict=True):
                    generator.set_state(state)
            for place in self.prologue.thawed:
                call.tensors[place].requires_grad_(False)
            if isinstance(error, OtherBranch):
                raise
            raise OtherBranch from error
