"""The work that is done inside a worker."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradgauge.base.util import machine
from gradgauge.base.util.machine import without_home
from gradgauge.errors import Unavailable, UsageError, case_failure, summarise
from gradgauge.probes import load_probe
from gradgauge.results import Verdict
from gradgauge.runner import worker
from gradgauge.runner.catalog.sources import FileSource, ScenarioSource, locate
from gradgauge.runner.locks import take_turns
from gradgauge.runner.outcome import CellOutcome, FaultLocation
from gradgauge.runner.specs import BackendSpec, CaseSpec

if TYPE_CHECKING:
    from gradgauge.case.prepared import PreparedCase

# torch is imported inside each job, so that the parent process never waits for it.


@dataclass(frozen=True)
class Readiness:
    """What a look at a case found.

    Attributes:
        unavailable: The reason for each backend that cannot run it.
        nan: A sentence, if eager's own gradients hold NaN.
    """

    environment: dict[str, Any]
    unavailable: list[str | None]
    nan: str | None = None


@dataclass(frozen=True)
class Saved:
    """A backend has been saved, and the cell goes on in another process."""


def describe(case: CaseSpec, device: str | None) -> dict[str, Any]:
    from gradgauge.base.util.devices import resolve_device

    home = case.source.path.parent if isinstance(case.source, FileSource) else Path.cwd()
    return machine.environment(str(resolve_device(device or "cpu")).removesuffix(":0"), home)


def why_unavailable(backends: list[BackendSpec], device: str) -> list[str | None]:
    from gradgauge.base.util.devices import resolve_device

    return [backend.build().unavailable(resolve_device(device)) for backend in backends]


def usage(backend: BackendSpec) -> list[str]:
    """The lines of code that turn the backend on, if it can print itself."""
    recipe = backend.build().recipe()
    if recipe is None or recipe.function:
        return []
    unwrapped = (
        [] if recipe.runnable == "program" else [f"model = {recipe.runnable.replace('program', 'model', 1)}"]
    )
    return [*recipe.setup, f"model = {recipe.compile}", *unwrapped]


def look_at(case: CaseSpec, backends: list[BackendSpec]) -> Readiness:
    """Refuse an unusable case or backend once, before any cell runs."""
    from gradgauge.case.shared_memory import refuse_shared_writes
    from gradgauge.oracle.nans import nan_gradients
    from gradgauge.oracle.reference import Reference
    from gradgauge.steps.call import Call

    worker.announce("the case was being loaded")
    try:
        built = [backend.build() for backend in backends]
        prepared = case.prepare()
        prepared.batch_dims()
        _require_room(prepared, case.source.name)
        refuse_shared_writes(prepared.case)
        interpreter = (reference := Reference(prepared)).interpreter()
    except Unavailable as error:
        return Readiness(describe(case, case.device), [str(error)] * len(backends))
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{case.source.name} cannot be copied: {summarise(error)}. Make copy.deepcopy work on it."
        ) from error
    worker.announce_eager("the case")
    if failure := interpreter.run(Call("first look")).error:
        raise case_failure(f"In plain PyTorch, {case.source.name}", failure) from failure
    reasons = (backend.unavailable(prepared.device) for backend in built)
    unavailable = [reason and _about(case, reason) for reason in reasons]
    return Readiness(describe(case, str(prepared.device)), unavailable, nan_gradients(reference))


def _about(case: CaseSpec, reason: str) -> str:
    """A backend knows nothing of the case, and names the command that runs it elsewhere with `FILE`."""
    if isinstance(case.source, FileSource):
        return reason.replace("check FILE", f"check {shlex.quote(without_home(case.source.typed))}")
    if isinstance(case.source, ScenarioSource):
        name = shlex.quote(case.source.name)
        return reason.replace("check FILE", f"check {name}").replace(
            "run torch=", f"run scenario={name} torch="
        )
    return reason


def _require_room(prepared: "PreparedCase", name: str) -> None:
    """A cell holds the case's weights, eager's and the backend's, and both sides' gradients."""
    import torch

    with prepared.original.installed():
        tensors = [x for x in prepared.original.reach().tensors.values() if x.layout == torch.strided]
    needed = sum(x.numel() * x.itemsize * (5 if x.requires_grad else 3) for x in tensors if not x.is_nested)
    if prepared.device.type == "cpu" and needed > (limit := machine.memory_limit()):
        raise UsageError(
            f"{name} will not fit in memory. Judging it takes over {needed / 2**30:.3g} GiB, "
            f"and {limit / 2**30:.3g} GiB are at hand. Give the case fewer layers; their width can stay."
        )


def judge_cell(
    case: CaseSpec,
    spec: BackendSpec,
    probe: str,
    folder: Path | None,
    saved: bool = False,
    goes_on: bool = False,
    at_first_call: Mapping[str, tuple[float, bool]] | None = None,
    generated: Path | None = None,
) -> CellOutcome | Saved:
    """`folder` carries a saved backend to the next process, where there is one."""
    from gradgauge.base import compat
    from gradgauge.base.util import devices
    from gradgauge.errors import Unfit
    from gradgauge.oracle.hidden_leaves import with_hidden_leaves
    from gradgauge.probes.context import NoAnswer, ProbeContext
    from gradgauge.runner import compiling
    from gradgauge.runner.trial import try_probe

    worker.reuse_freed_memory()
    worker.announce("the case was being loaded")
    prepared, backend = with_hidden_leaves(case.prepare()), spec.build()
    worker.announce_eager("the calls that the probe chooses from")
    with devices.full_float32(prepared.device), compat.cold_graph_caches(generated):
        try:
            all_series = list(load_probe(probe)(ProbeContext(prepared, case.warmup, case.autocast)))
        except NoAnswer as reason:
            cause = f" ({summarise(reason.__cause__)})" if reason.__cause__ else ""
            return CellOutcome.unjudged(f"{reason}{cause}")
        if saved or not all_series[0].reloads:
            loaded = folder if saved else None
            return try_probe(
                prepared, backend, case.seed, all_series, loaded, goes_on, at_first_call
            ).outcome()
        worker.announce("the backend was being compiled and saved")
        try:
            if folder is None:
                raise Unfit("loading needs a new process, so pass isolate=True")
            compiling.save(prepared, backend, all_series[0].calls[0], folder)
        except Unfit as reason:
            return CellOutcome.unjudged(str(reason))
        except Exception as error:
            worker.log_error(error)
            detail = f"Compiling and saving raised {summarise(error).rstrip('.')}."
            return CellOutcome(
                Verdict.ERROR, detail, location=FaultLocation(0, 0, label=type(error).__name__)
            )
        return Saved()


def time_step(
    case: CaseSpec,
    spec: BackendSpec,
    seconds: float,
    stretches: int,
    first_compile: float,
    generated: Path | None = None,
    turns: Path | None = None,
) -> list[dict[str, Any]]:
    """`turns` is the lock of the timings that compile beside this one."""
    from gradgauge.base import compat
    from gradgauge.oracle.hidden_leaves import with_hidden_leaves
    from gradgauge.runner.timed_step import measure

    worker.announce("the step was being timed")
    wait = take_turns(turns) if turns else lambda: None
    try:
        prepared, backend = with_hidden_leaves(case.prepare()), spec.build()
        autocast = (prepared.device.type, case.autocast[0]) if len(case.autocast) == 1 else None
        with compat.cold_graph_caches(generated):
            return [measure(prepared, backend, seconds, stretches, first_compile, autocast, wait)]
    except Exception as error:  # a silent fault on an earlier call can hide this one from the cell
        raise UsageError(f"The step raised {summarise(error).rstrip('.')}.") from error


def run_studies(
    case: CaseSpec, spec: BackendSpec, studies: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """All at once, since a stored figure does not say which study it came from."""
    worker.announce("a study was running")
    return [figure for study in studies for figure in run_study(case, spec, study)]


def run_study(case: CaseSpec, spec: BackendSpec, study: Mapping[str, Any]) -> list[dict[str, Any]]:
    arguments = dict(study)
    function = locate(arguments.pop("_target_"))
    return [asdict(figure) for figure in function(case.prepare(), spec.build(), **arguments)]
