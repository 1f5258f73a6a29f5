"""One probe, put to eager and to one backend."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from gradgauge.backends.base import Backend
from gradgauge.backends.eager import Eager
from gradgauge.base import compat
from gradgauge.base.util.devices import require_usable, sticky_error
from gradgauge.case.prepared import PreparedCase
from gradgauge.errors import Unfit, UsageError, known_remedy, place_of, summarise
from gradgauge.oracle.allowance import elements
from gradgauge.oracle.consistency import judge_slopes
from gradgauge.oracle.finding import Fault
from gradgauge.oracle.judge import judge
from gradgauge.oracle.persistence import persistent_fault
from gradgauge.oracle.reference import Answer, Reference
from gradgauge.oracle.true_side import backend_is_true
from gradgauge.runner import compiling, worker
from gradgauge.runner.compiling import CompiledCopy
from gradgauge.runner.outcome import FaultLocation
from gradgauge.runner.verdict_builder import VerdictBuilder
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD
from gradgauge.steps.observation import Item, Observation, ValueKind

_FAILED_FORWARDS = 2  # a compiler that failed twice will not succeed on the third call


def try_probe(
    prepared: PreparedCase,
    backend: Backend,
    seed: int,
    all_series: list[Series],
    saved: Path | None = None,
    goes_on: bool = False,
    at_first_call: Mapping[str, tuple[float, bool]] | None = None,
) -> VerdictBuilder:
    """Unless it `goes_on`, it ends at the first silent fault, which no later one could outrank."""
    builder = VerdictBuilder(
        goes_on, unjudged_leaf=prepared.has_unjudged_leaf, doubts_eager=all_series[0].doubts_eager
    )
    if not (all_series[0].transform or all_series[0].doubts_eager):
        builder.basis.first_call = Call("", FORWARD_AND_BACKWARD, seed=_seed_of(seed, 0))
        builder.basis.at_first_call = dict(at_first_call or {})

    def run(backend: Backend, in_own_blocks: bool = False) -> None:
        for index, series in enumerate(all_series):
            if series.doubts_eager and not isinstance(backend, Eager):
                builder.skipped.append("this probe judges eager alone")
            elif not (builder.is_over or (in_own_blocks and series.transform)):
                start = FaultLocation(index, 0, in_own_blocks=in_own_blocks)
                _SeriesRun(prepared, backend, series, start, saved, builder).run(seed)

    run(backend)
    if builder.other_draws and not builder.is_over:
        builder.notes.append(
            "The backend draws its own random numbers, so it was held against its own forward."
        )
        # Slopes are a coarse test. With eager's draws, the rest of the program can be judged in full.
        if aligned := backend.with_eager_draws():
            run(aligned)
    # Compiling the whole would inline those blocks, and hide what goes wrong at their edges.
    if (regional := backend.on_own_blocks()) and _compiles_itself(prepared):
        run(regional, in_own_blocks=True)
    if all_series[-1].meets_cache and not builder.faults and (cached := backend.from_users_cache()):
        _try_users_cache(prepared, cached, seed, builder)
    require_usable(prepared.device)  # a replay that asserted has excused nothing
    return builder


def _try_users_cache(prepared: PreparedCase, cached: Backend, seed: int, builder: VerdictBuilder) -> None:
    """The cell has compiled afresh, and the user's script will not if the cache has its graphs."""
    series = Series([Call("backward()", FORWARD_AND_BACKWARD)], "as torch's compile cache serves it")
    own = VerdictBuilder(basis=builder.basis)
    _SeriesRun(prepared, cached, series, FaultLocation(0, 0), None, own).run(seed)
    remedy = (
        "Compiled afresh it is right, so the cache is stale. "
        "Delete the folder aotautograd in Inductor's cache, or set TORCHINDUCTOR_AUTOGRAD_CACHE=0."
    )
    builder.faults += [replace(fault, sentence=f"{fault.sentence} {remedy}") for fault in own.silent]


def _seed_of(seed: int, call: int) -> int:
    return 1000 * seed + call


def _compiles_itself(prepared: PreparedCase) -> bool:
    with prepared.original.installed():
        return prepared.original.reach().holds_compiled


@dataclass(frozen=True)
class _Turn:
    """A call, and its place among the others."""

    call: Call
    title: str
    location: FaultLocation

    @property
    def where(self) -> str:
        return (
            f"call {self.location.call + 1} ({self.title}{f': {self.call.about}' if self.call.about else ''})"
        )


class _SeriesRun:
    """One series: one reference and one compiled object."""

    def __init__(
        self,
        prepared: PreparedCase,
        backend: Backend,
        series: Series,
        start: FaultLocation,
        saved: Path | None,
        builder: VerdictBuilder,
    ) -> None:
        self._prepared, self._backend, self._series = prepared, backend, series
        self._start, self._saved, self._builder = start, saved, builder
        self._reference = Reference(prepared, series.transform)
        self._compiled_copy: CompiledCopy | None = None
        self._suspicions: list[tuple[_Turn, list[Item]]] = []
        self._strays: dict[int, Tensor] = {}
        self._aborted: list[int] = []  # the calls whose forward raised
        self._agreed = self._differentiated = self._has_diverged = False

    def run(self, seed: int) -> None:
        series, builder = self._series, self._builder
        builder.notes += [series.caveat] if series.caveat else []
        turns = list(self._turns(seed))
        for turn in turns:
            earlier, silent = list(builder.faults), len(builder.silent)
            self._take(turn)
            is_new = len(builder.silent) > silent
            if is_new and self._aborted and not self._shows_afresh(turns[: turn.location.call + 1]):
                builder.faults = earlier
                break
            gives_up = len(self._aborted) >= _FAILED_FORWARDS and not self._agreed
            if builder.is_over or self._has_diverged or gives_up:
                break
        if self._compiled_copy is None:
            return
        if self._suspicions and not builder.is_over:
            turn, suspects = max(self._suspicions, key=lambda suspicion: len(suspicion[1]))
            if fault := persistent_fault(
                self._reference, self._compiled_copy.interpreter, turn.call, suspects
            ):
                builder.add_fault(
                    fault, f"{turn.where}, repeated with slightly moved values", turn.title, turn.location
                )
        needs_backward = self._differentiated and series.transform is None
        evidence = self._compiled_copy.compiled.evidence()
        builder.add_evidence(evidence, series.label, agreed=self._agreed, needs_backward=needs_backward)

    def _turns(self, seed: int) -> Iterator[_Turn]:
        blocks = "with only the case's own compiled blocks" * self._start.in_own_blocks
        for number, call in enumerate(self._series.calls):
            title = ", ".join(filter(None, (call.label, self._series.label, blocks)))
            yield _Turn(replace(call, seed=_seed_of(seed, number)), title, replace(self._start, call=number))

    def _shows_afresh(self, turns: list[_Turn]) -> bool:
        """Without the calls that raised: a forward that stops half-way leaves the model's state broken."""
        builder = VerdictBuilder()
        fresh = _SeriesRun(self._prepared, self._backend, self._series, self._start, self._saved, builder)
        for turn in turns:
            if turn.location.call not in self._aborted and not (builder.silent or fresh._aborted):
                fresh._take(turn)
        return bool(builder.silent)

    def _take(self, turn: _Turn) -> None:
        worker.announce_eager(turn.where)
        answer = self._reference.ask(turn.call)
        require_usable(self._prepared.device)
        if reason := _unanswered(answer):
            self._builder.skipped.append(f"{turn.title}: {reason}")
            return
        if self._strays.keys() & answer.seen.strays.keys():  # so the function did not make it
            self._builder.unjudged_leaf = True
        self._strays = answer.seen.strays
        if answer.seen.slopes:
            self._take_slopes(turn, answer)
            return
        worker.announce(f"the backend was running {turn.where}")
        try:
            compiled_copy = self._compiled_copy = self._compiled_copy or self._compile(turn.call)
        except Exception as error:
            self._note_error(error, "loading" if self._saved else "compiling", turn)
            self._aborted += [turn.location.call] * _FAILED_FORWARDS
            return
        seen = compiled_copy.interpreter.run(turn.call)
        if seen.error and sticky_error(self._prepared.device):  # its own assert, so no tensor can be read
            raise UsageError(f"On {turn.where}, the backend raised {summarise(seen.error).rstrip('.')}.")
        if turn.call.is_change:
            self._follow_change(turn, answer, seen)
            return
        if seen.error and (eagers := self._eagers_error_after_inference(turn)):
            self._builder.skipped.append(f"{turn.title}, and what follows: eager raised {summarise(eagers)}")
            self._has_diverged = True
            return
        self._aborted += [] if seen.returned else [turn.location.call]
        self._differentiated |= any(value is not None for value in seen.of_kind(ValueKind.GRADIENT).values())
        if not seen.error:
            if self._builder.compile_seconds is None:
                self._builder.compile_seconds = compiled_copy.seconds + max(
                    0.0, seen.seconds - answer.seen.seconds
                )
            self._builder.call_seconds.append((turn.call.label, seen.seconds))
        worker.announce(f"{turn.where} was being judged")
        self._judge(turn, answer, seen, compiled_copy)
        if seen.error:  # it stopped short of steps that eager took, such as an optimiser's
            state = compiled_copy.interpreter.state().items()
            seen.values |= {Item(ValueKind.STATE, name, name): tensor.detach() for name, tensor in state}
        self._reference.advance(answer, seen)

    def _eagers_error_after_inference(self, turn: _Turn) -> Exception | None:
        """A model may keep an inference tensor, as in a cache. The reference's copy of it is a normal one."""
        calls = self._series.calls[: turn.location.call + 1]
        if not any(call.mode == "inference_mode" for call in calls[:-1]):
            return None
        uncopied = compiling.compile_copy(self._prepared, Eager(), calls[0], self._series).interpreter
        *_, last = (uncopied.run(call).error for call in calls)
        return last

    def _take_slopes(self, turn: _Turn, answer: Answer) -> None:
        finding = judge_slopes(answer.seen, self._builder.basis)
        self._builder.add_finding(finding)
        if finding.fault:
            self._builder.add_fault(finding.fault, turn.where, turn.title, turn.location)
        elif finding.gradients:
            self._builder.add_agreement(finding)
            self._builder.compiled_all_series += 1  # eager has nothing to fall back from

    def _follow_change(self, turn: _Turn, answer: Answer, seen: Observation) -> None:
        if seen.error:  # the two models now differ, so no later call would say anything
            self._builder.skipped.append(f"{turn.title}, and what follows: {summarise(seen.error)}")
            self._has_diverged = True
        else:
            self._reference.advance(answer, seen)

    def _compile(self, call: Call) -> CompiledCopy:
        if self._saved:
            compiled_copy = compiling.load_copy(self._prepared, self._backend, self._saved)
        else:
            compiled_copy = compiling.compile_copy(self._prepared, self._backend, call, self._series)
        compiled_copy.interpreter.cotangents = self._reference.cotangents
        return compiled_copy

    def _judge(self, turn: _Turn, answer: Answer, seen: Observation, compiled_copy: CompiledCopy) -> None:
        builder = self._builder
        known: list[Fault] = []
        while True:
            try:
                finding = judge(answer, seen, compiled_copy.interpreter, builder.basis, known)
            except Unfit as error:
                builder.unfit = str(error)
                return
            builder.add_finding(finding)
            if not finding.fault or finding.fault in known:
                break
            known.append(finding.fault)
            if room := backend_is_true(answer, seen, finding.fault, self._series.transform):
                builder.add_eagers_fault(finding.fault, turn.where, room, turn.call.autocast)
            else:
                builder.add_fault(finding.fault, turn.where, turn.title, turn.location)
            if builder.is_over:
                return
        if finding.fault:  # the test of a random function's slope, which cannot pass over a tensor
            return
        if turn.call.is_misuse and compat.is_refusal_of_write(seen.error):
            builder.add_agreement(finding)
        elif seen.error:
            # A refusal of the probe's own `retain_graph` can be excused, but not one of the model's.
            is_models = answer.differentiates_itself and not (seen.returned or self._series.transform)
            self._note_error(seen.error, turn.where, turn, may_excuse=not is_models)
        elif finding.gradients or not finding.other_draws:
            self._agreed = True
            self._suspicions += [(turn, finding.suspects)] if finding.suspects else []
            builder.add_agreement(finding)
            builder.saw_gradient = builder.saw_gradient or _returns_derivatives(answer)

    def _note_error(self, error: Exception, where: str, turn: _Turn, may_excuse: bool = True) -> None:
        if isinstance(error, Unfit):
            self._builder.skipped.append(str(error))
        elif may_excuse and (excuse := self._backend.excuse(error)):
            self._builder.skipped.append(excuse)
        elif self._series.doubts_eager:
            self._builder.skipped.append(f"{turn.title}: eager raised {summarise(error)}")
        else:
            worker.log_error(error)
            place = f" It arose at {line}." if (line := place_of(error)) else ""
            self._builder.add_error(
                f"{where[0].upper()}{where[1:]} raised {summarise(error).rstrip('.')}.{place}",
                turn.title,
                replace(turn.location, label=type(error).__name__),
            )


def _returns_derivatives(answer: Answer) -> bool:
    return any(not nans.all() for nans in _nans(answer)) and answer.differentiates_itself


def _nans(answer: Answer) -> Iterator[Tensor]:
    outputs = answer.seen.of_kind(ValueKind.OUTPUT).values()
    return (elements(value).isnan() for value in outputs if isinstance(value, Tensor))


def _unanswered(answer: Answer) -> str | None:
    if answer.seen.error:
        error = answer.seen.error
        return f"eager raised {summarise(error).rstrip('.')}. {known_remedy(error) or ''}".strip()
    if answer.call.invented and any(nans.any() for nans in _nans(answer)):
        return "eager gives NaN for these inputs"
    return None
