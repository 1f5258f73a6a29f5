"""The oracle's word on a cell: on the user's case, and on a draft that stands in for it."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradgauge import devices
from gradgauge.backends.base import Unfit
from gradgauge.case import Case, Inputs
from gradgauge.errors import summarise
from gradgauge.probes import load_probe
from gradgauge.probes.base import NoAnswer, Survey
from gradgauge.repro import script
from gradgauge.repro.draft import Draft
from gradgauge.repro.live import Live
from gradgauge.results import Verdict
from gradgauge.runner import compiling
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.runner.tally import Showing
from gradgauge.runner.trial import try_probe
from gradgauge.runner.worker import Failed, Returned

_open_scripts = ExitStack()


@dataclass(frozen=True)
class Ruling:
    """`other_draws` says that the backend draws other random numbers than eager."""

    verdict: Verdict
    detail: str
    showing: Showing | None = None
    other_draws: bool = False


def _judge(case: CaseSpec, spec: BackendSpec, probe: str, folder: Path, is_saved: bool) -> Ruling | None:
    """None once the backend is saved, for the next process to load."""
    with _open_scripts:
        subject, backend = case.prepare(), spec.build()
        with devices.full_float32(subject.device):
            try:
                sessions = list(load_probe(probe)(Survey(subject, case.warmup)))
                if sessions[0].reloads and not is_saved:
                    return compiling.save(subject, backend, sessions[0].calls[0], folder)  # type: ignore[func-returns-value]
            except (NoAnswer, Unfit) as reason:
                return Ruling(Verdict.INCONCLUSIVE, f"Nothing could be judged: {reason}.")
            except Exception as error:
                return Ruling(
                    Verdict.ERROR, f"Compiling and saving raised {summarise(error)}", Showing(0, 0, None)
                )
            trial = try_probe(subject, backend, case.seed, sessions, folder if is_saved else None)
            return Ruling(*trial.verdict(), trial.showing, trial.other_draws)


def rule(isolation: Isolation, case: CaseSpec, backend: BackendSpec, probe: str) -> Ruling:
    title = f"{case.source.name} {backend.name} {probe}"
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        job = partial(_judge, case, backend, probe, Path(folder))
        outcome = isolation.run(title, partial(job, is_saved=False))
        if isinstance(outcome, Returned) and outcome.value is None:
            outcome = isolation.run(title, partial(job, is_saved=True))
    if isinstance(outcome, Returned):
        return outcome.value
    if isinstance(outcome, Failed):
        return Ruling(Verdict(outcome.kind), outcome.sentence)
    return Ruling(Verdict.INCONCLUSIVE, outcome.message)


@dataclass(frozen=True)
class DraftSource:
    """A draft as a case, whose further examples are those of its later calls."""

    draft: Draft
    name: str = "the shrunk case"

    def load(self) -> Case:
        draft = self.draft
        module = _open_scripts.enter_context(script.write(draft, also=Live.HELPERS).imported())
        live = Live(draft, module)
        examples = [
            Inputs(*live.arguments(index, draft.as_given)[:2]) for index in range(len(draft.examples))
        ]
        dims = {each.label: each.batch_dim for each in draft.examples[0].inputs if each.batch_dim is not None}
        return Case(
            live.model,
            examples[0].args,
            examples[0].kwargs,
            more_inputs=examples[1:],
            batch_dims=dims or None,
            loss=module.given.loss if draft.has_loss else None,
        )
