"""Tracing a call in several ways, from the most symbolic to the least, until one agrees with eager."""

import contextvars
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch

from gradgauge.base import compat
from gradgauge.base.objects.generators import unshared
from gradgauge.engines import find_engine
from gradgauge.errors import Unfit
from gradgauge.joint.autograd.executable import BuildCache
from gradgauge.joint.call import CallInputs
from gradgauge.joint.capture.caches import cleared_on_failure, forbid_gradients
from gradgauge.joint.capture.eager_run import Mismatch, run_in_eager
from gradgauge.joint.capture.substitute import CallResult
from gradgauge.joint.capture.tracer import Dimensions, Rewritable, TraceJob, Tracer, UntraceableHooks
from gradgauge.joint.ir.lines import Refusal, Stopped, as_refusal, naming, refusal
from gradgauge.joint.record.handlers import handler_in_backward
from gradgauge.joint.trace import Trace

_NOT_FORWARD = "it has no compiled forward mode: "
_CHANGES_BY_ITSELF = "Look for state that changes by itself, such as a clock, and pass its value in"
_OR_A_DECOMPOSITION = ". If engine='eager' takes the call, this engine decomposes that op wrongly"


def trace(job: TraceJob, build_cache: BuildCache) -> Trace:
    transformed, is_dual = compat.transforms_active() or compat.in_forward_mode(), compat.in_forward_mode()
    if compat.forward_mode_depth() > 1:
        raise refusal(f"{_NOT_FORWARD}one such derivative is taken of another", "Take one in reverse mode")
    build_cache.context = contextvars.copy_context()
    state = job.call.state
    with (
        as_traced(),
        compat.isolated(),
        unshared(),
        naming(state.submodules()),
        cleared_on_failure(state.objects),
    ):
        try:
            try:
                traced, tracer = _best_trace(job, build_cache, transformed, defers_hooks=False)
            except UntraceableHooks:
                traced, tracer = _best_trace(job, build_cache, transformed, defers_hooks=True)
            if is_dual and (why := tracer.not_forward()):
                raise refusal(f"{_NOT_FORWARD}{why}", "Compile around the jvp")
            return traced
        except Stopped as stopped:
            raise stopped.args[0] from None
        except Unfit as error:
            raise as_refusal(error) from None
        finally:
            job.observer.in_backward.clear()


def as_traced() -> AbstractContextManager[object]:
    """Forward mode is derived from the backward, so it is traced with gradients on."""
    return torch.enable_grad() if compat.in_forward_mode() else nullcontext()


def _best_trace(
    job: TraceJob, build_cache: BuildCache, transformed: bool, defers_hooks: bool
) -> tuple[Trace, Tracer]:
    """As much is kept symbolic as the function allows: numbers and sizes, sizes alone, or nothing."""

    def attempt(
        free: Dimensions | None, with_numbers: bool, as_sizes: Collection[str] = (), job: TraceJob = job
    ) -> tuple[Trace, Tracer] | Exception:
        """A trace, or why there is none. An error of the eager run is the function's own, and is raised."""
        eager_run = run_in_eager(job.call, job.guards, job.stand_ins, defers_hooks, job.observer.listening)
        if refused := handler_in_backward(code for code, *_ in job.observer.in_backward):
            raise refused
        job.observer.in_backward.clear()  # of a gradient that the function takes itself
        job.review(eager_run)
        once = _starts_an_optimiser(job.call, eager_run.called)
        builds = BuildCache(find_engine("eager")) if once else build_cache
        new_tracer = partial(Tracer, job, eager_run, builds, transformed, defers_hooks, as_sizes)
        try:
            traced = (tracer := new_tracer()).run(free, with_numbers)
        except Rewritable as rewritable:
            try:
                traced = (tracer := new_tracer()).run(free, with_numbers, *rewritable.args)
            except Exception:
                return attempt(free, with_numbers, as_sizes, replace(job, rewrites=False))
        except UntraceableHooks:
            raise
        except Mismatch as mismatch:
            remedy = _CHANGES_BY_ITSELF + _OR_A_DECOMPOSITION * bool(builds.decompositions())
            return refusal(f"its trace differs from eager: {mismatch}", remedy, mismatch.line)
        except Exception as error:
            return error
        finally:
            forbid_gradients(eager_run.leaves)
        job.review(eager_run)  # the backward has run too by now
        return traced, tracer

    ways = [(job.free, True), (job.free, False), (None, True), (None, False)]
    for free, with_numbers in ways[2 * (job.free is None) :]:
        if job.free is not None and free is None and with_numbers and not job.numbers:
            continue
        made = attempt(free, with_numbers)
        if isinstance(made, Exception) and job.call.arrays:
            made = attempt(free, with_numbers, job=replace(job, writes_arrays=True))
        if not isinstance(made, Exception):
            # `torch.Size` takes the value of any integer but a symbolic size.
            taken = set[str]().union(*made[1].recorder.found.fixed.values())
            fixed = {name for name in taken if type(job.call.numbers()[name]) is int}
            better = (
                attempt(free, True, fixed, made[1].job)
                if fixed and free is not None and with_numbers
                else made
            )
            return made if isinstance(better, Exception) else better
        error = made
    raise as_refusal(error) from (error.__cause__ if isinstance(error, Refusal) else error)


def _starts_an_optimiser(call: CallInputs, called: CallResult) -> bool:
    """Such a call never comes again, so building its graph would be a waste."""
    objects = (*call.state.objects, *call.arguments.objects)
    changed = {id(call.holders[place]) for place, _ in called.effects.stores}
    return any(
        isinstance(x, torch.optim.Optimizer) and not x.state and id(x.state) in changed for x in objects
    )
