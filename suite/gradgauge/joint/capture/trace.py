"""A traced call: when it applies, and how it is run in place of the Python function."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects import holders
from gradgauge.base.objects.generators import same_draws
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.base.util.devices import is_capturing
from gradgauge.engines.symbols import Size, Sizes, evaluate
from gradgauge.joint.autograd import stages
from gradgauge.joint.autograd.executable import OP_BY_OP
from gradgauge.joint.autograd.function import GraphFunction
from gradgauge.joint.autograd.guard import GUARD, BackwardGuard, StateRead
from gradgauge.joint.capture.aliasing import ViewOf
from gradgauge.joint.capture.ambient import AmbientGuard
from gradgauge.joint.capture.entanglement import refuse_overlap, refuse_related
from gradgauge.joint.capture.output_spec import Filling, GraphOutput, Tuple, filled
from gradgauge.joint.capture.substitute import CallEffects, CallInputs
from gradgauge.joint.ir.agreement import generators
from gradgauge.joint.ir.lines import Refusal, SourceLine, located, refusal
from gradgauge.joint.ir.program import Instruction, Program
from gradgauge.joint.ir.prologue import DefinedSize, EagerPrologue
from gradgauge.joint.ir.sizes import Gaps, Order, ShapeGuard, gaps_of, is_laid_out, laid_out, order_of
from gradgauge.joint.record.hooks import unless_undefined


class OtherBranch(Exception):
    """The data, or a changing number, takes Python down another path than the one traced."""

    def __init__(self, line: SourceLine | None = None, number: str = "") -> None:
        cause = f"{number} changed, and Python needs its value" if number else "the data took another way"
        super().__init__(cause + located(line))
        self.line, self.number = line, number


class NotFinite(OtherBranch):
    def __str__(self) -> str:
        return "a derivative that was rewritten is not finite"


@dataclass(frozen=True)
class TensorGuard:
    """What a trace assumes of a tensor. A `Size` in `shape` is a bare symbol; `is_leaf` may be left open."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool | None
    order: Order
    shape: tuple[int | Size, ...]
    gaps: Gaps = None

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorGuard":
        """One that may carry a tangent counts as requiring grad: forward mode is derived from reverse."""
        layers = compat.layers(tensor)
        requires_grad = any(layer.requires_grad for layer in layers) or compat.may_have_tangent(tensor)
        if len(layers) > 1:
            return cls(tensor.dtype, tensor.device, requires_grad, True, None, (*tensor.shape,))
        looks = order_of(tensor), (*tensor.shape,), gaps_of(tensor)
        return cls(tensor.dtype, tensor.device, requires_grad, tensor.is_leaf, *looks)

    def difference(self, other: "TensorGuard") -> str | None:
        """The first property in which a tensor described by `other` fails this guard."""
        for name in ("dtype", "device", "requires_grad"):
            if getattr(self, name) != getattr(other, name):
                return name
        pairs = zip(self.shape, other.shape, strict=False)
        if len(self.shape) != len(other.shape) or any(type(a) is int and a != b for a, b in pairs):
            return "shape"
        if (self.order, self.gaps) != (other.order, other.gaps):
            return "memory layout"
        return None if self.is_leaf in (None, other.is_leaf) else "is_leaf"


@dataclass(frozen=True)
class Write:
    """An input that the call changes in place, the output that it becomes, and whether autograd sees it."""

    input: int
    output: int
    tracked: bool


@dataclass(frozen=True)
class Condition:
    """What an output must be. One that is `of_rewrite` says that the derivatives are finite."""

    output: int
    expected: Any
    line: SourceLine | None
    of_rewrite: bool = False


@dataclass(frozen=True)
class HookedModule:
    """One of a trace's `module_calls`, and which side of it: 1 for the inputs, 2 for the outputs."""

    call: int
    side: int


Edit = ViewOf | Write | HookedModule


@lru_cache(maxsize=256)
def _clauses_about(holds: str, symbols: frozenset[str]) -> str:
    """The part of a conjunction that these symbols decide."""
    whole = ast.parse(holds, mode="eval").body
    clauses = whole.values if isinstance(whole, ast.BoolOp) and isinstance(whole.op, ast.And) else [whole]
    known = [
        clause
        for clause in clauses
        if {x.id for x in ast.walk(clause) if isinstance(x, ast.Name)} <= {*symbols, "math", "max", "min"}
    ]
    return " and ".join(f"({ast.unparse(clause)})" for clause in known) or "True"


@dataclass(frozen=True)
class BoundTrace:
    """A trace, fitted to tensors of known sizes. `copied` are those that it needs denser than they are."""

    trace: "GuardedTrace"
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
class GuardedTrace:
    """A forward graph function, and what surrounds it in Python.

    Attributes:
        thawed: Inputs that the function makes require grad; `frozen` are the reverse.
        preserved: Written inputs whose old values a backward may read.
        addressed: Inputs whose memory the function addresses by `as_strided`.
        differentiated: Inputs in which the function itself differentiates.
        reaching: Inputs from which it computes what it differentiates.
        edits: What is done to the outputs in real autograd, each with the rank of its outputs.
        numbers: The user's name for each changing number. `number_guards` are what is assumed of them.
        layout_matters: Inputs that are written or viewed, so that a copy in another layout will not do.
        holds_op_by_op: The sizes, 0 and 1 among them, for which the Python code took the same path.
        not_forward: Why forward mode cannot be derived from this trace, if so.
        asks_about_autograd: Whether the code, under a transform, read the grad mode or a `requires_grad`.
        fixed_at: Where the code first depended on a symbolic size of each input, by name.
        hooked_then_written: Inputs that are hooked and written. On a view, a write replaces the node.
        backward_reads: The state that Python code reads in the backward. None if it runs no such code.
        saved_results: The outputs whose values the backward reads.
    """

    function: GraphFunction
    effects: CallEffects
    guards: Sequence[TensorGuard]
    shape_guard: ShapeGuard
    writes: Sequence[Write] = ()
    conditions: Sequence[Condition] = ()
    thawed: Sequence[int] = ()
    frozen: Sequence[int] = ()
    preserved: Sequence[int] = ()
    addressed: Sequence[int] = ()
    differentiated: Sequence[int] = ()
    prologues: Sequence[EagerPrologue | DefinedSize] = ()
    names: Sequence[str] = field(default_factory=list)
    reaching: Sequence[int] = ()
    edits: Sequence[tuple[float, Edit]] = ()
    numbers: Mapping[str, str] = field(default_factory=dict)
    number_guards: Mapping[str, SourceLine | None] = field(default_factory=dict)
    layout_matters: Sequence[int] = ()
    holds_op_by_op: str = "False"
    not_forward: str = ""
    fixed_at: Mapping[str, SourceLine] = field(default_factory=dict)
    check: Check | None = None
    ambient: AmbientGuard | None = None
    asks_about_autograd: bool = False
    hooked_then_written: Sequence[int] = ()
    backward_reads: Sequence[StateRead] | None = None
    saved_results: Sequence[int] = ()

    def plan(
        self, tensors: Sequence[Tensor], guards: Sequence[TensorGuard], op_by_op: bool = False
    ) -> BoundTrace | None:
        sizes: dict[str, Any] = {}
        for mine, given in zip(self.guards, guards, strict=True):
            if mine != given:
                if mine.difference(given):
                    return None
                sizes.update(
                    (repr(a), b) for a, b in zip(mine.shape, given.shape, strict=True) if type(a) is Size
                )
        holds = self.shape_guard.holds
        if self.prologues or self.numbers:  # `inputs` checks the rest, once it is known
            holds = _clauses_about(holds, frozenset(sizes))
        if not (op_by_op or (min(sizes.values(), default=2) >= 2 and evaluate(holds, sizes))):
            return None
        loose = [n for n, tensor in enumerate(tensors) if not is_laid_out(tensor, guards[n].order)]
        copied = [] if self.function.transformed else loose
        return BoundTrace(self, sizes, copied, self.shape_guard.holds, op_by_op)

    def run(
        self, call: CallInputs, plan: BoundTrace, give_up: Callable[[Refusal], None] | None = None
    ) -> Any:
        """`give_up` hears of a refusal that comes in the backward."""
        tensors, function, effects, guard = call.tensors, self.function, self.effects, None
        if (self.writes or self.addressed) and not function.transformed:
            self._refuse_entangled(tensors, plan)
        if self.differentiated:
            refuse_related(tensors, self.differentiated, self.reaching, self.names)
        if give_up and (self.saved_results or self.backward_reads is not None):
            guard = BackwardGuard(give_up)
            plan = BoundTrace(self, {**plan.sizes, GUARD: guard}, plan.copied, plan.holds)  # type: ignore[dict-item]
        before = [holders.items(call.holders[place]) for place, _ in effects.stores]
        if self.conditions or self.prologues or self.numbers or plan.op_by_op:
            values, sizes, outputs = self._attempt(call, plan)
        else:
            values, sizes = self.inputs(call, plan)
            outputs = self._forward(values, sizes)
        slots = [slot.value for slot in call.slots] if call.state.slots or call.arguments.slots else ()
        filling = Filling(outputs, (call.state.objects, call.arguments.objects, slots), sizes)
        if self.writes:  # before views are made, since a later write would have torch rebuild their nodes
            self._write_untracked(tensors, outputs)
        if self.edits or function.stages:
            waiting = list(self.edits)
            edit = partial(self._edit, tensors, filling, waiting, {})
            outputs = (
                stages.attach(function, values, sizes, outputs, edit) if function.stages else list(outputs)
            )
            edit(outputs, math.inf)
            filling.outputs = outputs
        for write in self.writes:
            if write.tracked and outputs[write.output] is not tensors[write.input]:
                with torch.enable_grad():
                    tensors[write.input].copy_(outputs[write.output])
        for place in self.frozen:
            tensors[place].requires_grad_(False)
        result = effects.result.fill(filling)
        if effects.stores or effects.calls or effects.hooks:
            self._store(call, filling, before)
        if guard and self.backward_reads:
            guard.note_state(self.backward_reads, call.holders)
        if guard and self.saved_results:
            guard.note_results({place: outputs[place] for place in self.saved_results})
        return result

    @property
    def is_rewritten(self) -> bool:
        return any(condition.of_rewrite for condition in self.conditions)

    def is_current(self) -> bool:
        return not (self.ambient and self.ambient.changed())

    def applies(self, call: CallInputs, plan: BoundTrace) -> bool:
        """Whether the data and the changing numbers take the traced path. It changes nothing."""
        if not (self.conditions or self.prologues or self.numbers):
            return True
        try:
            with same_draws(call.tensors), torch.no_grad():
                values, sizes = self.inputs(call.detached(), plan)
                if self.conditions:
                    self._require_conditions(self.function.apply([x.detach() for x in values], sizes))
        except (OtherBranch, RuntimeError, IndexError):
            return False
        return True

    def inputs(self, call: CallInputs, plan: BoundTrace) -> tuple[list[Tensor], Sizes]:
        """What the graph function is given."""
        values = list(call.tensors)
        for place in self.thawed:
            values[place].requires_grad_(True)
        if plan.copied or self.preserved:
            with torch.enable_grad():
                for place in {*plan.copied, *self.preserved}:
                    values[place] = laid_out(values[place], self.guards[place].order)
        if self.prologues or self.numbers or plan.op_by_op:
            return values, self.extend(values, call, plan)
        return values, plan.sizes

    def extend(self, values: list[Tensor], call: CallInputs, plan: BoundTrace) -> Sizes:
        """Add the prologues' results to `values`, and give all sizes and numbers."""
        sizes = {**plan.sizes, **call.numbers()} if self.numbers else dict(plan.sizes)
        for prologue in self.prologues:
            if not prologue.extend(values, sizes, 0 if plan.op_by_op else 2):
                raise OtherBranch(prologue.line)
        if evaluate(self.holds_op_by_op if plan.op_by_op else self.shape_guard.holds, sizes):
            return {**sizes, OP_BY_OP: True} if plan.op_by_op else sizes
        for source, line in self.number_guards.items():
            if not evaluate(source, sizes):
                raise OtherBranch(line, self._named(source))
        defined = [x for x in self.prologues if isinstance(x, DefinedSize)]
        if defined:
            raise OtherBranch(defined[0].line, self._named(defined[0].source))
        raise OtherBranch(next((x.line for x in self.prologues), None))

    def _named(self, source: str) -> str:
        names = [self.numbers[symbol] for symbol in re.findall(r"\bn\d+\b", source)]
        return " or ".join(dict.fromkeys(names))

    def _forward(self, values: list[Tensor], sizes: Sizes) -> Any:
        """With stages, the outputs are not yet joined to autograd."""
        if not self.function.stages:
            return self.function.apply(values, sizes)
        values += self.function.constants_at(sizes)
        with torch.no_grad():
            return self.function.run(values, sizes)

    def _require_conditions(self, outputs: Sequence[Tensor]) -> None:
        for condition in self.conditions:
            if outputs[condition.output].item() != condition.expected:
                raise NotFinite if condition.of_rewrite else OtherBranch(condition.line)

    def _attempt(self, call: CallInputs, plan: BoundTrace) -> tuple[list[Tensor], Sizes, Any]:
        """The graph changes nothing, so it can be run first and its conditions be read after."""
        draws = self.function.executable.program.draws and not is_capturing()
        if draws and others_run_user_code() and any(not x.of_rewrite for x in self.conditions):
            cause = "it draws random numbers and branches on its data, beside another thread"
            raise refusal(cause, "Use torch.where in place of the branch", self.conditions[0].line)
        drawing = generators(call.tensors) if draws else []
        states = [generator.get_state() for generator in drawing]
        try:
            values, sizes = self.inputs(call, plan)
            outputs = self._forward(values, sizes)
            self._require_conditions(outputs)
            return values, sizes, outputs
        except (OtherBranch, RuntimeError, IndexError, ArithmeticError) as error:
            # An op may reject data that its branch was written to keep from it.
            if drawing and not others_run_user_code():  # who would draw the same numbers twice
                for generator, state in zip(drawing, states, strict=True):
                    generator.set_state(state)
            for place in self.thawed:
                call.tensors[place].requires_grad_(False)
            if isinstance(error, OtherBranch):
                raise
            raise OtherBranch from error

    def _edit(
        self,
        tensors: Sequence[Tensor],
        filling: Filling,
        waiting: list[tuple[float, Edit]],
        hooks: dict[int, Any],
        outputs: list[Tensor],
        rank: float,
    ) -> None:
        """Make the edits whose outputs come before `rank`."""
        while waiting and (waiting[0][0] < rank or rank == math.inf):
            _, edit = waiting.pop(0)
            if isinstance(edit, ViewOf):
                outputs[edit.place] = edit.make(
                    (outputs if edit.of_output else tensors)[edit.base], filling.sizes
                )
                continue
            with torch.enable_grad():
                if isinstance(edit, Write):
                    outputs[edit.output] = tensors[edit.input].copy_(outputs[edit.output])
                    continue
                filling.outputs, template = outputs, self.effects.module_calls[edit.call]
                assert isinstance(template, Tuple)
                side = template.parts[edit.side]
                assert isinstance(side, Tuple)
                if edit.call not in hooks:
                    hooks[edit.call] = compat.module_backward_hooks(template.parts[0].fill(filling))
                hook = hooks[edit.call]
                hooked = (hook.setup_input_hook if edit.side == 1 else hook.setup_output_hook)(
                    side.fill(filling)
                )
                for part, tensor in zip(side.parts, hooked, strict=True):
                    if isinstance(part, GraphOutput):
                        outputs[part.place] = tensor

    def _write_untracked(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        with torch.no_grad():
            plain = [
                (tensors[write.input], outputs[write.output]) for write in self.writes if not write.tracked
            ]
            # The batched copy takes no negative or conjugate view.
            if self.function.transformed or any(x.is_neg() or x.is_conj() for x, _ in plain):
                for target, new in plain:
                    target.detach().copy_(new)  # forward mode ignores no_grad, and the tangent must stay
            elif plain:
                compat.copy_all(*zip(*plain, strict=True))

    def _store(self, call: CallInputs, filling: Filling, before: Sequence[holders.Items]) -> None:
        places, grads = call.holders, list(call.grads or ())
        for (place, entries), held in zip(self.effects.stores, before, strict=True):
            holders.update(places[place], held, filled(entries, filling))
        for tensor, old, new in zip(call.tensors, grads, call.grads or (), strict=False):
            if new is not old:
                tensor.grad = new
        for effect in self.effects.calls:
            effect.fill(filling)
        for pair in self.effects.hooks:
            tensor, hook = pair.fill(filling)
            _ = tensor.grad_fn  # renews a view's node after a write to its base, or hooking it would crash
            tensor.retain_grad() if hook is None else tensor.register_hook(partial(unless_undefined, hook))

    def _refuse_entangled(self, tensors: Sequence[Tensor], plan: BoundTrace) -> None:
        if self.writes:
            refuse_overlap(tensors, [write.input for write in self.writes], self.names)
        for place in self.hooked_then_written:
            if compat.view_base(tensors[place]) is not None:
                raise refusal(f"it hooks {self.names[place]}, a view, and also writes to it", "Pass a clone")
        for place in self.addressed:
            if place in plan.copied or tensors[place].storage_offset():
                raise refusal(f"as_strided addresses memory around {self.names[place]}", "Pass a clone")
