"""A compiled callable in a running program, and the course of one check."""

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from gradgauge.backends.base import Evidence
from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.reach import reach
from gradgauge.case import Inputs
from gradgauge.case.cloning import Clones
from gradgauge.diagnosis.watching.case_file import Moment
from gradgauge.diagnosis.watching.compilers import Compiler
from gradgauge.diagnosis.watching.recording import Recording, Unlucky
from gradgauge.diagnosis.watching.replay import OTHER_DRAWS, Replayer
from gradgauge.diagnosis.watching.schedule import Schedule, shapes_of
from gradgauge.diagnosis.watching.session import TURN, Session, aside, unwatched
from gradgauge.diagnosis.watching.tally import Tally
from gradgauge.diagnosis.watching.tap import Flow, current_autocast
from gradgauge.errors import Unfit, summarise
from gradgauge.oracle.nans import has_nan
from gradgauge.steps.call import Call

_RECOMPILES_KEPT = 8


def _call(number: int) -> Call:
    if torch.is_grad_enabled():
        return Call(f"step {number}", autocast=current_autocast())
    return Call(f"call {number} without gradients", mode="no_grad", autocast=current_autocast())


class Watched:
    """A step is a call with gradients enabled. Calls without are counted apart, and checked as often."""

    def __init__(self, session: Session, compiler: Compiler) -> None:
        self._session, self._compiler = session, compiler
        self._process = 0

    def _begin(self) -> None:
        """In each process that calls it."""
        session, compiler = self._session, self._compiler
        name, self._process = self._tally.name if self._process else "", os.getpid()
        self._schedules = [Schedule(compiler.first_steps, session.every) for _ in ("no_grad", "enable_grad")]
        self._tally: Tally = Tally(session, compiler, [each.count for each in self._schedules], name)
        self._replayer = Replayer(self._tally.builder.basis, compiler.backend == "inductor")
        self._recompiles: deque[Moment] = deque(maxlen=_RECOMPILES_KEPT)
        session.join(self._tally.close)

    def __call__(self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if TURN.is_taken or self._process != os.getpid():
            with TURN.lock:
                if self._process != os.getpid():
                    self._begin()
        session, compiler, tally = self._session, self._compiler, self._tally
        with_grad = torch.is_grad_enabled()
        if session.waiting:
            session.settle()
        if session.is_closed or compat.is_recomputing():
            return unwatched(run)
        schedule, coverage = self._schedules[with_grad], tally.coverage
        if tally.builder.silent:
            schedule.count.calls += 1
            return unwatched(run)
        is_open = with_grad and (
            coverage.has_open_tensors or (coverage.has_backward and not tally.builder.agreed)
        )
        is_due, number = schedule.advance(args, kwargs, is_open), schedule.count.calls
        # Autograd's own threads, on which a checkpoint repeats its forward, are daemons too.
        if with_grad and (thread := threading.current_thread()).daemon and compat.backward_pass() == -1:
            tally.daemons.add(thread)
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
        (compilations, runs), first_node = compiler.counts(), compat.next_autograd_node()
        result = unwatched(run, None if is_due else record)
        has_compiled = compiler.counts()[0] != compilations
        compiler.has_compiled |= has_compiled
        if recordings:
            self._await_backward(recordings[0], result, number, runs)
        elif with_grad and coverage.needs_following and not compat.what_is_tracing():
            coverage.follow(pytree.tensors(result), first_node)
        schedule.count.is_owed |= has_compiled
        if has_compiled and not (is_due or recordings):
            schedule.count.unchecked[shapes_of(args, kwargs)] = _call(number).label
            tally.save()
        if has_compiled or number == 1:
            self._remember(schedule, _call(number), Inputs(args, kwargs))
        return result

    def _remember(self, schedule: Schedule, call: Call, inputs: Inputs) -> None:
        with aside():  # a check meets the same error, and names it
            found = reach(self._compiler.eager())
            schedule.follow(found.numbers, found.modules)
            copied = pytree.map_tensors(Clones(pytree.tensors(inputs)).deriver(), inputs)
            self._recompiles.append(
                Moment(call, copied, {name: x.value for name, x in found.numbers.items()})
            )

    def _attempt(self, call: Call) -> AbstractContextManager[None]:
        """Whatever goes wrong in the block leaves the call unjudged, and training untouched."""

        def skip(error: Exception) -> None:
            is_passing = isinstance(error, Unlucky)
            is_retried = is_passing and self._schedules[call.mode is None].count.retry()
            reason = str(error) if isinstance(error, Unfit) else f"checking it raised {summarise(error)}"
            self._tally.skip(
                call, reason, is_passing=is_passing, quietly=is_retried and error.args != (OTHER_DRAWS,)
            )

        self._tally.take_name()
        return aside(skip)

    def _await_backward(self, recording: Recording, result: Any, number: int, runs: int) -> None:
        waiting, earlier, call, key = self._session.waiting, list(self._recompiles), _call(number), object()
        held, is_over = [recording], False
        if recording.prepared.device.type == "cuda":
            # The check runs where the backward ends, and must see this thread's own state.
            torch.autograd.set_multithreading_enabled(False)

        def finish(flow: Flow | None = None) -> None:
            """After each backward; or, without `flow`, once it is known that none will come."""
            was_waiting = waiting.pop(key, None)
            if self._tally.builder.silent or self._process != process or not (flow or was_waiting):
                return
            if not held:
                self._tally.skip(
                    call, "a further backward came after its graph was freed. Pass retain_graph=True"
                )
                return
            own = held.pop() if flow is None or flow.is_last else held[0]
            own.flow = replace(flow or Flow(), obstacle=obstacle or (flow and flow.obstacle) or None)
            self._judge(own, call, number, evidence, earlier)

        with self._attempt(call):
            tap, obstacle, process = (
                recording.returned(result, finish),
                recording.flow.obstacle,
                self._process,
            )
            evidence = self._compiler.evidence(runs, tap.kinds)
            waiting[key], is_over = (finish, weakref.ref(tap)), not tap.kinds
        if is_over:
            finish()

    def _judge(
        self, recording: Recording, call: Call, number: int, evidence: Evidence | None, earlier: list[Moment]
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
                warning = self._tally.add_fault(finding, recording, call, number, earlier)
            elif flow.obstacle or flow.create_graph:
                raise Unfit(
                    flow.obstacle or "its gradient is differentiated again. Move autograd.grad into it"
                )
            elif spoiled := [name for name, gradient in flow.gradients.items() if has_nan(gradient)]:
                raise Unfit(f"the gradient for {spoiled[0]} holds NaN, and so does eager's")
            else:
                self._tally.add_agreement(finding, recording, call, number, evidence)
        with TURN.lock:
            self._tally.save()
        if warning:
            self._session.warn(warning)
