"""`check` and `assert_gradients`."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gradgauge.backends.base import Backend
from gradgauge.base.objects.reach import reach, unused_name
from gradgauge.case import Case
from gradgauge.case.shared_memory import refuse_shared_writes
from gradgauge.errors import UsageError, summarise
from gradgauge.results import Results
from gradgauge.runner import gate
from gradgauge.runner.accepted import AcceptedFaults
from gradgauge.runner.catalog import Catalog, resolve_all
from gradgauge.runner.catalog.uses import resolve_use
from gradgauge.runner.in_process import InProcess
from gradgauge.runner.isolation import Isolation, share_cores
from gradgauge.runner.pickling import Parcel
from gradgauge.runner.schedule import Schedule
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, pairings_for


@dataclass(frozen=True)
class _LiveSource:
    name: str
    load: Callable[[], Case]


def check(
    fn: Callable[..., Any] | Case,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Any = None,
    probes: str | Iterable[str] | None = None,
    device: Any = None,
    isolate: bool = True,
    timing: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    for_use: str | None = None,
    accept: str | os.PathLike[str] | None = None,
    skip: str | Iterable[str] | None = None,
    autocast: Any = None,
) -> Results:
    """Judge a function's or module's gradients under each backend.

    Args:
        fn: The callable, or a `Case`. It is copied, and left as it was found.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        backends: Each is a name, a compile function, a `Backend`, or one of those paired with a dict
            of options. A dict gives them names of your own, or maps names to options.
        probes: Names of probes; by default, those of `gradgauge check`.
        device: Where to move the case; by default it stays where it is.
        isolate: Run each cell in a process of its own. Without that there is no time limit, and
            Dynamo's caches are reset in this process.
        timing: Time each backend against eager too.
        timeout: Seconds for each cell.
        for_use: "training", "derivatives", "per-sample" or "deployment": picks the probes and the backends.
        accept: A file of known faults, as for `--accept`. A cell with no others is marked as accepted.
        skip: Names of probes to leave out.
        autocast: The precision that you train in: "none", "bfloat16", "float16" or "both", or a dtype.

    Examples:
        >>> model, x = torch.nn.Linear(8, 1), torch.randn(4, 8)
        >>> results = gradgauge.check(model, (x,), backends="aot_eager", probes="first_order")
        >>> print(results.cells[0].verdict)
        ok
    """
    case = fn if isinstance(fn, Case) else Case(fn, args, kwargs)  # type: ignore[arg-type]
    accepted = None if accept is None else AcceptedFaults(accept)
    use = resolve_use(for_use, probes, skip, autocast)
    specs = _backend_specs(use.backends if backends is None else backends)
    if not (specs and use.probes):
        raise UsageError("backends and probes each need at least one entry. Leave them out for the defaults.")

    def run(schedule: Schedule, load: Callable[[], Case], specs: list[BackendSpec]) -> Results:
        spec = CaseSpec(_LiveSource(_name_of(case.fn), load), None if device is None else str(device))
        pairings = pairings_for(use, spec, specs, timing)
        if accepted is None:
            return schedule.run(pairings)
        return accepted.marked(schedule.run(list(map(accepted.looking_past, pairings))))

    def run_here() -> Results:
        return run(Schedule(InProcess(), workers=0), lambda: case, specs)

    if not isolate:
        return run_here()
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        try:
            refuse_shared_writes(case)  # a worker's copy no longer shows it
            things = [case, *(spec.own and spec.own() for spec in specs)]
            parcel = Parcel.pack(things, reach(case.fn).variables, Path(folder) / "case.pt")
        except Exception as error:
            obstacle = summarise(error)
        else:
            sent = [
                replace(spec, own=spec.own and partial(parcel.part, 1 + i)) for i, spec in enumerate(specs)
            ]
            workers, threads = share_cores()
            try:
                return run(Schedule(Isolation(timeout, threads), workers), partial(parcel.part, 0), sent)
            except UsageError as error:  # it may lean on something that only this process has, such as an op
                obstacle = str(error)
    results = run_here()  # raises in its turn if the case is unusable anywhere
    warnings.warn(
        f"The case could not move to another process, so it ran in this one. {obstacle}", stacklevel=2
    )
    return results


def assert_gradients(
    fn: Callable[..., Any] | Case,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Any = None,
    accept: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Results:
    """Like `check`, but it raises `AssertionError` wherever `gradgauge check` would exit 1.

    `accept` is a file of known faults, as for `--accept`. A warning says when one of them is gone.

    Examples:
        >>> x = torch.randn(4, requires_grad=True)
        >>> gradgauge.assert_gradients(torch.sin, (x,), backends=lambda _: torch.cos, probes="first_order")
        Traceback (most recent call last):
        AssertionError: ...
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    accepted = None if accept is None else AcceptedFaults(accept)
    results = check(fn, args, kwargs, backends=backends, accept=accept, **options)
    named = None if backends is None else [spec.name for spec in _backend_specs(backends)]
    for sentence in accepted.gone(results.cells) if accepted else ():
        warnings.warn(sentence, stacklevel=2)
    if failures := gate.failures(results, named, accepted.unexcused if accepted else None):
        raise AssertionError("\n".join(failures))
    return results


def _name_of(thing: Any) -> str:
    thing = thing.func if isinstance(thing, partial) else thing
    return str(getattr(thing, "__name__", type(thing).__name__)).strip("<>")


def _backend_specs(backends: Any) -> list[BackendSpec]:
    catalog = Catalog()
    known = catalog.files("backend")
    specs: list[BackendSpec] = []
    for label, backend, options in _entries(backends):
        if isinstance(backend, str):
            for name in resolve_all("backend", backend, known):
                specs.append(replace(BackendSpec.named(name, options, catalog), name=label or name))
        elif callable(backend) or isinstance(backend, Backend):
            name = label or unused_name(_name_of(backend), {**known, **{spec.name: spec for spec in specs}})
            specs.append(BackendSpec(name, options=options, own=partial(lambda own: own, backend)))
        else:
            raise UsageError(f"{backend!r} is no backend. Give a name, a compile function or a Backend.")
    return specs


def _entries(backends: Any) -> Iterable[tuple[str | None, Any, dict[str, Any]]]:
    """Each backend, with the name that the user gave it and its options."""

    def has_options(entry: Any) -> bool:
        return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], Mapping)

    if isinstance(backends, Mapping):
        labelled = [(None, (k, v)) if isinstance(v, Mapping) else (k, v) for k, v in backends.items()]
    elif (
        isinstance(backends, str)
        or has_options(backends)
        or callable(backends)
        or not isinstance(backends, Iterable)
    ):
        labelled = [(None, backends)]
    else:
        labelled = [(None, entry) for entry in backends]
    return [
        (label, *((entry[0], dict(entry[1])) if has_options(entry) else (entry, {})))
        for label, entry in labelled
    ]
