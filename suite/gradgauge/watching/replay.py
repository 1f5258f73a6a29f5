"""Putting a recorded call to eager, and to the judge."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from gradgauge.case.cloning import Convert
from gradgauge.compat import TorchDispatchMode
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
from gradgauge.steps.interpreter import Interpreter, really_eager
from gradgauge.steps.observation import Observation, ValueKind
from gradgauge.util.seeding import seed_everything
from gradgauge.watching.draws import AS_INDUCTOR
from gradgauge.watching.recording import Recording, grads_of, is_same

_LEFT_GRAD = ".grad that the call leaves"
_HEADROOM = 16
_OTHER_DRAWS = (
    "the compiled code draws other random numbers than eager. "
    "Under Inductor, set torch._inductor.config.fallback_random = True"
)


class Overflow(Unfit):
    """A gradient scaler skips such a step, and tries the next with a smaller scale."""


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
    scale: int = 1

    def run(self, frame: Frame) -> None:
        recording, flow, own = self.recording, self.recording.flow, frame.setup.leaves
        for name, grad in recording.grads.items():
            own[name].grad = None if grad is None else grad.to(own[name].dtype, copy=True)
        frame.pass_in(frame.setup.arguments())
        with _Fence(recording.live), torch.set_grad_enabled(recording.with_grad):
            results = frame.show(frame.evaluate(frame.fn, frame.inputs), "output")
        frame.show_gradients(_LEFT_GRAD, {name: own[name].grad for name in recording.grads_after})
        for name in grads_of(own):
            own[name].grad = None
        frame.seen.differentiable = list(results)
        if flow.cotangents.keys() - results.keys():
            results = {**frame.model_copy.reach().tensors, **frame.given, **results}
        # A result that eager lacks or does not differentiate is the judge's to name.
        if missing := [
            name for name in flow.cotangents if name not in results and not name.startswith("output")
        ]:
            raise Unfit(f"the loss uses {missing[0]}, which eager does not leave")
        results = {name: y for name, y in results.items() if name in flow.cotangents and y.requires_grad}
        results = {name: y for name, y in results.items() if y.shape == flow.cotangents[name].shape}
        frame.protect_strays(results)
        if results:
            cotangents = [flow.cotangents[name].to(y.dtype) * self.scale for name, y in results.items()]
            is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            with (
                Call("", autocast=flow.autocast).grad_mode(),
                _Fence({}) if is_distributed else nullcontext(),
            ):
                torch.autograd.backward(list(results.values()), cotangents)
        frame.show_gradients("gradient", {name: own[name].grad for name in flow.gradients})


class _Resumed(Reference):
    """Its calls start from the random state that the recorded call started from."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.prepared)
        self._rewind = recording.rewind
        self.draws: AbstractContextManager[object] = nullcontext()

    def interpreter(self, convert: Convert | None = None) -> Interpreter:
        return replace(super().interpreter(convert), context=self._context, seed=self._seed)

    def _seed(self, seed: int) -> None:
        seed_everything(seed) if seed else self._rewind()

    @contextmanager
    def _context(self) -> Iterator[None]:
        with really_eager(), self.draws:
            yield


class Replayer:
    """Judges the recorded calls of one compiled callable. It raises `Unfit` for a call that it cannot."""

    def __init__(self, basis: Basis, is_inductor: bool) -> None:
        self._basis = basis
        # The ways in which eager may draw, with the one that agreed last in front.
        self._ways: list[Callable[[], Any]] = [nullcontext, *(AS_INDUCTOR if is_inductor else ())]
        self._draws_have_agreed = False

    def judge(self, recording: Recording, call: Call) -> Finding:
        seen, reference, faulty = recording.seen, _Resumed(recording), None
        seen.show_gradients(_LEFT_GRAD, recording.grads_after)
        seen.show_gradients("gradient", recording.flow.gradients)
        for way in list(self._ways):
            reference.draws = way()
            answer = reference.ask(replace(call, steps=(_Repeat(recording),)))
            if error := answer.seen.error:
                raise error if isinstance(error, Unfit) else Unfit(f"eager raised {summarise(error)}")
            if answer.is_random and answer.seen.generator_state != seen.generator_state:
                continue
            self._add_state(recording, answer)
            if torch.float16 in _dtypes(call, seen) and _overflows(answer, seen, recording):
                raise Overflow("a gradient overflowed in float16")
            # With the same draws it is a function like any other, so the judge is not told of them.
            plain = replace(answer, seen=replace(answer.seen, generator_state=None))
            finding = judge(plain, seen, answer.interpreter, self._basis)
            if not answer.is_random:
                return finding
            if not finding.fault:
                self._ways.insert(0, self._ways.pop(self._ways.index(way)))
                self._draws_have_agreed = True
                return finding
            one_mask_may_differ = way is not nullcontext and finding.fault.item.kind is ValueKind.OUTPUT
            if self._draws_have_agreed or not (one_mask_may_differ or draws_differ(answer, seen)):
                faulty = faulty or finding
        if faulty is None:
            raise Unfit(_OTHER_DRAWS)
        return faulty

    @staticmethod
    def _add_state(recording: Recording, answer: Answer) -> None:
        after = {} if recording.is_stale else {**recording.before(), **recording.changed}
        for item, value in answer.seen.of_kind(ValueKind.STATE).items():
            if item.leaf not in after or is_same(value, after[item.leaf]):
                del answer.seen.values[item]
            else:
                recording.seen.values[item] = after[item.leaf].detach()


def _dtypes(call: Call, seen: Observation) -> set[torch.dtype]:
    own = {value.dtype for value in seen.values.values() if isinstance(value, torch.Tensor)}
    return own | ({getattr(torch, call.autocast[1])} if call.autocast else set())


def _overflows(answer: Answer, seen: Observation, recording: Recording) -> bool:
    """Near the limit only one side may overflow, since a compiler keeps some values in float32."""

    def is_finite(side: Observation) -> bool:
        gradients = side.of_kind(ValueKind.GRADIENT).values()
        return all(elements(each).isfinite().all() for each in gradients if each is not None)

    larger = replace(answer.call, steps=(_Repeat(recording, _HEADROOM),))
    return not is_finite(answer.seen) or not (
        is_finite(seen) or is_finite(answer.replay(answer.variation, larger))
    )
