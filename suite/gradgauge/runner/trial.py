"""One probe, put to eager and to one backend, down to a verdict."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from gradgauge.backends.base import Backend, Evidence, Unfit
from gradgauge.errors import known_remedy, summarise
from gradgauge.oracle.finding import Fault
from gradgauge.oracle.judge import judge
from gradgauge.oracle.persistence import persistent_fault
from gradgauge.oracle.reference import Answer, Reference
from gradgauge.probes.base import Session
from gradgauge.results import TensorError, Verdict
from gradgauge.runner import compiling, worker
from gradgauge.runner.compiling import Contender
from gradgauge.subject.call import Call, Item, Kind, Observation
from gradgauge.subject.subject import Subject

_TENSORS_KEPT = 16
_NOTES_KEPT = 12
_FAILED_FORWARDS = 2  # a compiler that failed twice will not succeed on the third call


@dataclass(frozen=True)
class Showing:
    """The calls that led to a fault, counted from zero, for whoever reproduces it."""

    session: int
    call: int
    label: str | None


@dataclass
class Trial:
    """Gathers what the calls show. It ends at the first silent fault, which no later one could outrank."""

    subject: Subject
    backend: Backend
    seed: int
    saved: Path | None = None
    silent: tuple[Verdict, str] | None = None
    loud: str | None = None
    showing: Showing | None = None
    agreed: int = 0
    saw_gradient: bool = False
    compiled_sessions: int = 0
    other_draws: bool = False
    was_excused: bool = False
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    evidence: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, TensorError] = field(default_factory=dict)
    call_seconds: list[tuple[str, float]] = field(default_factory=list)
    compile_seconds: float | None = None

    def run(self, sessions: Iterable[Session]) -> None:
        for index, session in enumerate(sessions):
            self._run_session(index, session)
            if self.silent:
                return

    def _run_session(self, index: int, session: Session) -> None:
        self.notes += [session.caveat] if session.caveat else []
        reference = Reference(self.subject, session.wrap)
        contender: Contender | None = None
        agreed_before, failures, differentiated = self.agreed, 0, False
        suspicion: tuple[Call, str, Showing, list[Item]] | None = None
        for number, call in enumerate(session.calls):
            call = replace(call, seed=1000 * self.seed + number)
            where = f"call {number + 1} ({', '.join(filter(None, (call.label, session.label)))})"
            worker.announce(f"eager was running {where}")
            answer = reference.ask(call)
            if reason := _unanswered(answer):
                self.skipped.append(f"{', '.join(filter(None, (call.label, session.label)))}: {reason}")
                continue
            worker.announce(f"the backend was running {where}")
            if contender is None:
                try:
                    contender = self._compile(call, session)
                except Exception as error:
                    self._note_error(
                        error, "loading" if self.saved else "compiling", Showing(index, number, None)
                    )
                    return
                contender.player.cotangents = reference.cotangents
            seen = contender.player.play(call)
            self._note_time(contender, call, seen, answer)
            worker.announce(f"{where} was being judged")
            showing = Showing(index, number, None)
            suspects = self._judge(answer, seen, contender, where, showing)
            if len(suspects) > (len(suspicion[-1]) if suspicion else 0):
                suspicion = call, where, showing, suspects
            differentiated |= any(value is not None for value in seen.of_kind(Kind.GRADIENT).values())
            failures += not seen.returned
            if self.silent or (failures >= _FAILED_FORWARDS and self.agreed == agreed_before):
                break
            reference.advance(answer, seen)
            del answer, seen  # or the next call would hold two sets of gradients
        if contender is not None:
            if suspicion and not self.silent:
                call, where, showing, suspects = suspicion
                if fault := persistent_fault(reference, contender.player, call, suspects):
                    self._note_fault(fault, f"{where}, repeated with slightly moved values", showing)
            backward_expected = differentiated and session.wrap is None
            self._note_evidence(
                contender.compiled.evidence(), session, self.agreed > agreed_before, backward_expected
            )

    def _compile(self, call: Call, session: Session) -> Contender:
        if self.saved:
            return compiling.load_copy(self.subject, self.backend, self.saved)
        return compiling.compile_copy(self.subject, self.backend, call, session)

    def _judge(
        self, answer: Answer, seen: Observation, contender: Contender, where: str, showing: Showing
    ) -> list[Item]:
        """Returns the gradients that deserve a second look."""
        finding = judge(answer, seen, contender.player)
        self.notes += finding.notes
        self.other_draws |= finding.other_draws
        for tensor in finding.tensors:
            self.tensors[tensor.name] = max(tensor, self.tensors.get(tensor.name, tensor), key=_closeness)
        if finding.fault:
            self._note_fault(finding.fault, where, showing)
        elif seen.error:
            self._note_error(seen.error, where, showing)
        elif finding.gradients or not finding.other_draws:
            self.agreed += 1
            self.saw_gradient = self.saw_gradient or finding.gradients > 0 or _returns_derivatives(answer)
        return [] if seen.error else finding.suspects

    def _note_fault(self, fault: Fault, where: str, showing: Showing) -> None:
        self.silent = fault.verdict, f"On {where}, {fault.sentence}."
        self.showing = replace(showing, label=fault.item.label)

    def _note_error(self, error: Exception, where: str, showing: Showing) -> None:
        if isinstance(error, Unfit):
            self.skipped.append(str(error))
        elif excuse := self.backend.excuse(error):
            self.skipped.append(excuse.rstrip("."))
            self.was_excused = True
        else:
            worker.log_error(error)
            if self.loud is None:
                self.loud = f"{where[0].upper()}{where[1:]} raised {summarise(error).rstrip('.')}."
                self.showing = showing

    def _note_time(self, contender: Contender, call: Call, seen: Observation, answer: Answer) -> None:
        if not seen.error:
            if self.compile_seconds is None:
                self.compile_seconds = contender.seconds + max(0.0, seen.seconds - answer.seen.seconds)
            self.call_seconds.append((call.label, seen.seconds))

    def _note_evidence(
        self, evidence: Evidence | None, session: Session, agreed: bool, backward: bool
    ) -> None:
        if evidence is None:
            self.evidence["values_only"] = True
            self.notes.append(
                "The backend offers no evidence that compiled code ran, so only values were judged."
            )
            self.compiled_sessions += agreed
            return
        for key, runs in (("forward", evidence.forward), ("backward", evidence.backward)):
            if runs is not None:
                self.evidence[key] = self.evidence.get(key, 0) + runs
        self.evidence = {**evidence.facts, **self.evidence}
        missing = (
            "forward" if not evidence.forward else "backward" if backward and evidence.backward == 0 else None
        )
        if agreed and missing:
            self.notes.append(
                f"No compiled {missing} ran{f' when {session.label}' if session.label else ''}."
            )
        self.compiled_sessions += agreed and not missing

    def verdict(self) -> tuple[Verdict, str]:
        if self.silent:
            return self.silent
        if self.loud:
            return Verdict.ERROR, self.loud
        if not self.saw_gradient:
            reason = (
                self.skipped[0]
                if self.skipped
                else "eager gives no usable gradient; an argument or parameter must require grad"
            )
            return Verdict.INCONCLUSIVE, f"Nothing could be judged: {reason.rstrip('.')}."
        if not self.compiled_sessions:
            part = "backward" if self.evidence.get("forward") else "code"
            return Verdict.NOT_COMPILED, f"The values agree, but no compiled {part} ran."
        basis = ", judged on values only" if self.evidence.get("values_only") else ""
        skipped = f"; {len(self.skipped)} skipped" if self.skipped else ""
        return Verdict.OK, f"{self.agreed} calls agree with eager{basis}{skipped}."

    def fields(self) -> dict[str, Any]:
        """The findings, as the fields of a cell."""
        verdict, detail = self.verdict()
        notes = [*(f"Skipped: {reason.rstrip('.')}." for reason in self.skipped), *self.notes]
        return {
            "verdict": verdict,
            "detail": detail,
            "notes": tuple(dict.fromkeys(notes))[:_NOTES_KEPT],
            "evidence": self.evidence,
            "tensors": tuple(sorted(self.tensors.values(), key=_closeness, reverse=True)[:_TENSORS_KEPT]),
            "call_seconds": tuple(self.call_seconds),
            "compile_seconds": self.compile_seconds,
        }


def _closeness(tensor: TensorError) -> float:
    return tensor.error / tensor.allowance


def _returns_derivatives(answer: Answer) -> bool:
    outputs = answer.seen.of_kind(Kind.OUTPUT).values()
    usable = any(isinstance(value, Tensor) and not value.isnan().all() for value in outputs)
    return usable and answer.differentiates_itself


def _unanswered(answer: Answer) -> str | None:
    if answer.seen.error:
        error = answer.seen.error
        return f"eager raised {summarise(error).rstrip('.')}. {known_remedy(error) or ''}".strip()
    outputs = answer.seen.of_kind(Kind.OUTPUT).values()
    if answer.call.invented and any(isinstance(value, Tensor) and value.isnan().any() for value in outputs):
        return "eager gives NaN for these inputs"
    return None


def try_probe(
    subject: Subject, backend: Backend, seed: int, sessions: list[Session], saved: Path | None = None
) -> Trial:
    trial = Trial(subject, backend, seed, saved)
    trial.run(sessions)
    # A warm compile cache can bring a refusal that a cold one would not, and the verdict must not differ.
    if trial.was_excused and not trial.saw_gradient and not trial.silent and (willing := backend.retaining()):
        trial = Trial(subject, willing, seed, saved)
        trial.run(sessions)
    if trial.other_draws and not trial.silent:
        trial.notes.append(
            "The backend draws its own random numbers, so it was held against its own forward."
        )
        # Slopes are a coarse test. With eager's draws, the rest of the program can be judged in full.
        if aligned := trial.backend.with_eager_draws():
            trial.backend = aligned
            trial.run(sessions)
    return trial
