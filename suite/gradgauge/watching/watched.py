"""A compiled callable in a running program, and the course of one check."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from gradgauge import compat
from gradgauge.backends.base import Evidence
from gradgauge.case import Inputs
from gradgauge.case.cloning import Clones
from gradgauge.errors import Unfit, summarise
from gradgauge.objects import pytree
from gradgauge.objects.reach import reach
from gradgauge.steps.call import Call
from gradgauge.watching.case_file import Moment
from gradgauge.watching.compilers import Compiler
from gradgauge.watching.recording import Recording
from gradgauge.watching.replay import Overflow, Replayer
from gradgauge.watching.schedule import Schedule, shapes_of
from gradgauge.watching.session import Session, aside, unwatched
from gradgauge.watching.tally import Tally
from gradgauge.watching.tap import Flow, current_autocast

_RETRIES = 32  # enough for a gradient scaler to come down from any usual scale
_RECOMPILES_KEPT = 8


def _call(number: int) -> Call:
    if torch.is_grad_enabled():
        return Call(f"step {number}", autocast=current_autocast())
    return Call(f"call {number} without gradients", mode="no_grad", autocast=current_autocast())


class Watched:
    """A step is a call with gradients enabled. Calls without are counted apart, and checked as often."""

    def __init__(self, session: Session, compiler: Compiler) -> None:
        self._session, self._compiler = session, compiler
        self._schedules = [Schedule(compiler.first_steps, session.every) for _ in ("no_grad", "enable_grad")]
        self._tally = Tally(session, compiler, self._schedules[True].unchecked)
        self._replayer = Replayer(self._tally.builder.basis, compiler.backend == "inductor")
        self._recompiles: deque[Moment] = deque(maxlen=_RECOMPILES_KEPT)
        self._retries = _RETRIES

    def __call__(self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, compiler, tally = self._session, self._compiler, self._tally
        with_grad = torch.is_grad_enabled()
        if session.waiting:
            session.settle()
        if tally.builder.silent or compat.is_recomputing() or os.getpid() != session.process:
            return unwatched(run)
        schedule = self._schedules[with_grad]
        is_due, number = schedule.advance(args, kwargs), schedule.calls
        recordings: list[Recording] = []

        def record() -> None:
            obstacle = compat.what_is_tracing()
            with self._attempt(_call(number)):
                if obstacle:
                    raise Unfit(f"it is called under {obstacle}")
                recordings.append(Recording(compiler.eager(), Inputs(args, kwargs), with_grad))
                recordings[0].is_stale = compiler.takes_buffers()

        if is_due:
            record()
        compilations, runs = compiler.counts()
        result = unwatched(run, None if is_due else record)
        has_compiled = compiler.counts()[0] != compilations
        compiler.has_compiled |= has_compiled
        if recordings:
            self._await_backward(recordings[0], result, _call(number), runs)
        schedule.is_owed |= has_compiled
        if has_compiled and not (is_due or recordings):
            schedule.unchecked[shapes_of(args, kwargs)] = _call(number).label
            tally.save()
        if has_compiled or number == 1:
            self._remember(schedule, _call(number), Inputs(args, kwargs))
        return result

    def _remember(self, schedule: Schedule, call: Call, inputs: Inputs) -> None:
        with suppress(Exception), aside():  # a check meets the same error, and names it
            found = reach(self._compiler.eager())
            schedule.follow(found.numbers, found.modules)
            copied = pytree.map_tensors(Clones(pytree.tensors(inputs)).deriver(), inputs)
            self._recompiles.append(
                Moment(call, copied, {name: x.value for name, x in found.numbers.items()})
            )

    @contextmanager
    def _attempt(self, call: Call) -> Iterator[None]:
        """Whatever goes wrong in the block leaves the call unjudged, and training untouched."""
        self._tally.take_name()
        try:
            with aside():
                yield
        except Exception as error:
            if is_retried := isinstance(error, Overflow) and self._retries > 0:
                self._retries -= 1
                self._schedules[True].is_owed = True
            reason = str(error) if isinstance(error, Unfit) else f"checking it raised {summarise(error)}"
            self._tally.skip(call, reason, quietly=is_retried)

    def _await_backward(self, recording: Recording, result: Any, call: Call, runs: int) -> None:
        waiting, earlier, is_over = self._session.waiting, list(self._recompiles), False

        def finish(flow: Flow | None = None) -> None:
            if waiting.pop(id(recording), None) and not self._tally.builder.silent:
                if flow:
                    recording.flow = replace(flow, obstacle=recording.flow.obstacle or flow.obstacle)
                self._judge(recording, call, evidence, earlier)

        with self._attempt(call):
            tap = recording.returned(result, finish)
            evidence = self._compiler.evidence(runs, tap.kinds)
            waiting[id(recording)], is_over = (finish, weakref.ref(tap)), not tap.kinds
        if is_over:
            finish()

    def _judge(
        self, recording: Recording, call: Call, evidence: Evidence | None, earlier: list[Moment]
    ) -> None:
        flow, warning = recording.flow, None
        self._tally.device = recording.prepared.device.type
        with self._attempt(call):
            if flow.obstacle:
                recording.flow = Flow()  # the outputs can still be judged
            finding = self._replayer.judge(recording, call)
            if finding.fault and recording.is_stale and recording.changed:
                raise Unfit("DDP gave it rank 0's buffers inside the call. Compile the module inside DDP")
            if finding.fault:
                warning = self._tally.add_fault(finding, recording.prepared, call, earlier)
            elif flow.obstacle or flow.create_graph:
                raise Unfit(
                    flow.obstacle or "its gradient is differentiated again. Move autograd.grad into it"
                )
            else:
                self._tally.add_agreement(finding, call, evidence)
        self._tally.save()
        if warning:
            self._session.warn(warning)
