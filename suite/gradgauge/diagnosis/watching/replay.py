"""Putting a recorded call to eager, and to the judge."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects.generators import DrawingFrom, host_state, is_same_state
from gradgauge.case.cloning import Convert
from gradgauge.diagnosis.watching.draws import AS_INDUCTOR
from gradgauge.diagnosis.watching.hiding import unseen
from gradgauge.diagnosis.watching.recording import Recording, Unlucky, grads_of, is_same
from gradgauge.errors import Unfit, summarise
from gradgauge.oracle.allowance import elements
from gradgauge.oracle.basis import Basis
from gradgauge.oracle.finding import Finding
from gradgauge.oracle.judge import judge
from gradgauge.oracle.own_forward import draws_differ
from gradgauge.oracle.reference import Answer, Reference
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import Step
from gradgauge.steps.frame import Frame
from gradgauge.steps.interpreter import Interpreter, Variation, really_eager
from gradgauge.steps.observation import Observation, ValueKind

_LEFT_GRAD = ".grad that the call leaves"
_HEADROOM = 16
_CLOSE = 1e-2
OTHER_DRAWS = (
    "the compiled code draws other random numbers than eager, or another thread drew during the call. "
    "Under Inductor, set torch._inductor.config.fallback_random = True"
)


class _Fence(TorchDispatchMode):
    """Stops a replay before it reaches the other ranks, or the model that is being trained."""

    def __init__(self, live: dict[int, str]) -> None:
        super().__init__()
        self._live = live

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise Unfit(f"it communicates with other ranks ({op}), which eager cannot repeat on one")
        for operand in args:
            if id(operand) in self._live:
                raise Unfit(f"it reaches {self._live[id(operand)]} by a way that cannot be copied")
        return op(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Repeat(Step):
    """The recorded forward, and its backward under the recorded cotangents."""

    recording: Recording
    drawing: Callable[[], AbstractContextManager[object]]
    scale: int = 1

    def run(self, frame: Frame) -> None:
        recording, flow, own = self.recording, self.recording.flow, frame.setup.leaves
        for name, grad in recording.grads.items():
            own[name].grad = None if grad is None else grad.to(own[name].dtype, copy=True)
        frame.pass_in(frame.setup.arguments())
        with self.drawing(), _Fence(recording.live), torch.set_grad_enabled(recording.with_grad):
            results = frame.show(frame.evaluate(frame.fn, frame.inputs), "output")
        frame.show_gradients(_LEFT_GRAD, {name: own[name].grad for name in recording.grads_after})
        for name in grads_of(own):
            own[name].grad = None
        frame.seen.differentiable = list(results)
        if flow.cotangents.keys() - results.keys():
            results = {**frame.model_copy.reach().tensors, **frame.given, **results}
        # A result that eager lacks or does not differentiate is the judge's to name.
        returned = {item.label for item in recording.seen.values if item.root == "output"}
        if missing := [name for name in flow.cotangents if name not in results and name not in returned]:
            raise Unfit(f"the loss uses {missing[0]}, which eager does not leave")
        results = {name: y for name, y in results.items() if name in flow.cotangents and y.requires_grad}
        results = {name: y for name, y in results.items() if y.shape == flow.cotangents[name].shape}
        frame.protect_strays(results)
        if results:
            cotangents = [flow.cotangents[name].to(y.dtype) * self.scale for name, y in results.items()]
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            with (
                Call("", autocast=flow.autocast).grad_mode(),
                # Some formulas take another path under any mode, and may share a compiler's fault there.
                self.drawing() if flow.draws or recording.generators.has_drawn else nullcontext(),
                _Fence({}) if is_distributed else nullcontext(),
            ):
                torch.autograd.backward(list(results.values()), cotangents)
        frame.show_gradients("gradient", {name: own[name].grad for name in flow.gradients})


class _Resumed(Reference):
    """Its calls start from the random state that the recorded call started from."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.prepared)
        self._generators = recording.generators
        self.draws: AbstractContextManager[object] | None = None  # in place of eager's own way

    def interpreter(self, convert: Convert | None = None) -> Interpreter:
        return replace(super().interpreter(convert), context=self._context, seed=self._seed)

    def _seed(self, seed: int) -> None:
        self._generators.seed(seed) if seed else self._generators.rewind()

    def drawing(self) -> AbstractContextManager[object]:
        return nullcontext() if self.draws else DrawingFrom(self._generators)

    @contextmanager
    def _context(self) -> Iterator[None]:
        # Another way of drawing takes its seeds from the generators, which must therefore lie below it.
        below = DrawingFrom(self._generators) if self.draws else nullcontext()
        with really_eager(), below, self.draws or nullcontext():
            yield


def run_aside(recording: Recording, call: Call, around: AbstractContextManager[object]) -> Observation:
    """One call of a probe's kind on the recorded copy, from the seed that a worker would give it."""
    generators = recording.generators
    interpreter = replace(Reference(recording.prepared).interpreter(), seed=generators.seed)
    with unseen(generators.stand_ins()), DrawingFrom(generators), _Fence(recording.live):
        return interpreter.run(call, Variation(around=lambda: around))


def _as_eager() -> None:
    return None


class Replayer:
    """Judges the recorded calls of one compiled callable. It raises `Unfit` for a call that it cannot."""

    def __init__(self, basis: Basis, is_inductor: bool) -> None:
        self._basis = basis
        # The ways in which eager may draw, with the one that agreed last in front.
        self._ways: list[Callable[[], Any]] = [_as_eager, *(AS_INDUCTOR if is_inductor else ())]
        self._draws_have_agreed = False

    def judge(self, recording: Recording, call: Call) -> Finding:
        # `backward` has left the function mode that sets the default device.
        device = recording.default_device
        with unseen(recording.generators.stand_ins()), nullcontext() if device.type == "cpu" else device:
            return self._judge(recording, call)

    def _judge(self, recording: Recording, call: Call) -> Finding:
        seen = replace(recording.seen, values=dict(recording.seen.values))  # each backward adds its own
        reference, faulty, own = _Resumed(recording), None, recording.generators
        seen.show_gradients(_LEFT_GRAD, recording.grads_after)
        seen.show_gradients("gradient", recording.flow.gradients)
        for way in list(self._ways):
            reference.draws = way()
            answer = reference.ask(replace(call, steps=(_Repeat(recording, reference.drawing),)))
            if error := answer.seen.error:
                raise error if isinstance(error, Unfit) else Unfit(f"eager raised {summarise(error)}")
            ended = host_state(own.python, own.numpy)
            drew_alike = any(is_same_state(ended, other) for other in (own.start, recording.host_state))
            drew_alike &= not answer.is_random or answer.seen.generator_state == seen.generator_state
            # If another thread drew only after the call had, the outputs show it. But no fault is believed.
            if not (drew_alike or _have_close_outputs(answer.seen, seen)):
                continue
            self._add_state(recording, answer, seen)
            if torch.float16 in _dtypes(call, seen) and _overflows(answer, seen):
                raise Unlucky("a gradient overflowed in float16")
            # With the same draws it is a function like any other, so the judge is not told of them.
            plain = replace(answer, seen=replace(answer.seen, generator_state=None))
            finding = judge(plain, seen, answer.interpreter, self._basis)
            if finding.fault and not drew_alike:
                continue
            if not answer.is_random:
                return finding
            if not finding.fault:
                self._ways.insert(0, self._ways.pop(self._ways.index(way)))
                self._draws_have_agreed = True
                return finding
            one_mask_may_differ = way is not _as_eager and finding.fault.item.kind is ValueKind.OUTPUT
            if self._draws_have_agreed or not (one_mask_may_differ or draws_differ(answer, seen)):
                faulty = faulty or finding
        if faulty is None:
            raise Unlucky(OTHER_DRAWS)
        return faulty

    @staticmethod
    def _add_state(recording: Recording, answer: Answer, seen: Observation) -> None:
        after = {} if recording.is_stale else {**recording.before(), **recording.changed}
        for item, value in answer.seen.of_kind(ValueKind.STATE).items():
            if item.leaf not in after or is_same(value, after[item.leaf]):
                del answer.seen.values[item]
            else:
                seen.values[item] = after[item.leaf].detach()


def _dtypes(call: Call, seen: Observation) -> set[torch.dtype]:
    own = {value.dtype for value in seen.values.values() if isinstance(value, torch.Tensor)}
    return own | ({getattr(torch, call.autocast[1])} if call.autocast else set())


def _have_close_outputs(eager: Observation, seen: Observation) -> bool:
    pairs = [(x, seen.values.get(item)) for item, x in eager.of_kind(ValueKind.OUTPUT).items()]
    rows = [
        (elements(x).double(), elements(y).double())
        for x, y in pairs
        if torch.is_tensor(x) and torch.is_tensor(y)
    ]
    return bool(rows) and all(x.shape == y.shape and (x - y).norm() <= _CLOSE * x.norm() for x, y in rows)


def _overflows(answer: Answer, seen: Observation) -> bool:
    """Near the limit only one side may overflow, since a compiler keeps some values in float32."""

    def is_finite(side: Observation) -> bool:
        gradients = side.of_kind(ValueKind.GRADIENT).values()
        return all(elements(each).isfinite().all() for each in gradients if each is not None)

    repeat: Any = answer.call.steps[0]
    larger = replace(answer.call, steps=(replace(repeat, scale=_HEADROOM),))
    return not is_finite(answer.seen) or not (
        is_finite(seen) or is_finite(answer.replay(answer.variation, larger))
    )
