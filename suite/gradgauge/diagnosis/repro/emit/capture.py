"""A probe's calls on the user's own source, as a spec. This runs in a worker."""

import sys
import types
from dataclasses import replace
from pathlib import Path

import torch

from gradgauge.backends.base import Backend
from gradgauge.backends.recipe import Recipe, keywords
from gradgauge.case import Case, Inputs
from gradgauge.case.prepared import PreparedCase, prepare
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.examples import ExampleWriter
from gradgauge.diagnosis.repro.emit.spec import ArgumentSource, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.diagnosis.repro.emit.submodule import SubmoduleSource
from gradgauge.diagnosis.repro.source.bundle import Bundle
from gradgauge.diagnosis.repro.source.literals import Unwritable
from gradgauge.diagnosis.repro.source.paths import Paths
from gradgauge.errors import UsageError
from gradgauge.probes import load_probe
from gradgauge.probes.context import ProbeContext
from gradgauge.runner.catalog.sources import FileSource, ScenarioSource, Source, locate
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import MoveValues, SetNumber


def capture(
    case: CaseSpec,
    backend_spec: BackendSpec,
    probe: str,
    eager_draws: bool,
    import_path: tuple[Path, ...],
    own_blocks: bool = False,
) -> ReproSpec:
    """`eager_draws` and `own_blocks` choose those variants of the backend."""
    prepared, backend = case.prepare(), backend_spec.build()
    backend = (eager_draws and backend.with_eager_draws()) or backend
    backend = (own_blocks and backend.on_own_blocks()) or backend
    context = ProbeContext(prepared, case.warmup, case.autocast)
    all_series = list(load_probe(probe)(context))
    context.try_eager(Call("first look"))  # runs every import inside the case's functions
    bundle = Bundle(script.RESERVED)
    maker = _maker(case.source, bundle)
    unplaced = prepare(prepared.case)  # holds the user's own objects, where `prepared` may hold copies
    paths = Paths(prepared.case, bundle)
    holders = _holders(all_series, unplaced, paths)
    given = [c.inputs or prepared.inputs for s in all_series for c in s.calls]
    distinct = list({id(inputs): inputs for inputs in given}.values())
    numbers = iter([next(n for n, each in enumerate(distinct) if each is inputs) for inputs in given])
    try:
        examples = _examples(prepared, unplaced, distinct, bundle, paths)
    except Unwritable as reason:
        raise UsageError(
            f"No script can be written: {reason}. Make that value inside the function."
        ) from None
    series = tuple(
        ScriptSeries(tuple(_call(prepared, call, next(numbers)) for call in s.calls), s.transform)
        for s in all_series
    )
    recipe = _recipe(backend, backend_spec, bundle, import_path)
    shortcut = _shortcut(prepared.case, bundle)
    return ReproSpec(
        source=bundle.listing,
        model=maker,
        shortcut=shortcut,
        examples=examples,
        series=series,
        recipe=recipe,
        as_given=tuple(name for name, wanted in prepared.leaves.items() if wanted),
        holders=holders,
        places=_places(all_series, unplaced, paths),
        has_loss=prepared.case.loss is not None,
        reloads=all_series[0].reloads,
        adapted=recipe.traces,
        seed=case.seed,
        placement=_placement(case, prepared, unplaced),
        default_dtype=torch.get_default_dtype(),
    ).tidy()


def _maker(source: Source, bundle: Bundle) -> str:
    if isinstance(source, SubmoduleSource):
        whole = _maker(source.whole, bundle)
        return f"submodule_case({whole}, lambda model: {Paths(source.whole_case, bundle).of(source.module)})"
    if isinstance(source, FileSource):
        modules = reversed(list(sys.modules.items()))
        home = next(
            name
            for name, module in modules
            if getattr(module, "__dict__", {}).get("__file__") == str(source.path)
        )
        bundle.add(sys.modules[home])  # even if it lies among the installed packages
        return f"{bundle.name_of(home, source.function)}()"
    assert isinstance(source, ScenarioSource)
    arguments = dict(source.call)
    function = bundle.expression(locate(arguments.pop("_target_")))
    return f"{function}({keywords(**arguments).removeprefix(', ')})"


def _placement(case: CaseSpec, prepared: PreparedCase, unplaced: PreparedCase) -> str:
    """The arguments of `to` that move the user's own modules to the cell's device and dtype."""
    own = unplaced.original.reach().tensors.values()
    moves = case.device and any(tensor.device != prepared.device for tensor in own)
    casts = case.dtype and any(t.is_floating_point() and t.dtype != getattr(torch, case.dtype) for t in own)
    return ", ".join([repr(str(prepared.device))] * bool(moves) + [f"torch.{case.dtype}"] * bool(casts))


def _shortcut(case: Case, bundle: Bundle) -> str | None:
    fn = case.fn
    is_global = isinstance(fn, types.FunctionType) and fn.__globals__.get(fn.__name__) is fn
    return bundle.name_of(fn.__module__, fn.__name__) if is_global else None


def _holders(all_series: list[Series], prepared: PreparedCase, paths: Paths) -> dict[str, str]:
    found = prepared.original.reach()
    steps = (step for series in all_series for call in series.calls for step in call.steps)
    wanted = {*prepared.leaves, *(n for step in steps if isinstance(step, MoveValues) for n in step.names)}
    loose = {name: tensor for name, tensor in found.tensors.items() if name in wanted}
    things = {**found.roots, **{name: t for name, t in loose.items() if name not in found.registered}}
    return {name: path for name, thing in things.items() if (path := paths.of(thing))}


def _places(all_series: list[Series], prepared: PreparedCase, paths: Paths) -> dict[str, str]:
    steps = (step for series in all_series for call in series.calls for step in call.steps)
    numbers = prepared.original.reach().numbers
    names = (step.name for step in steps if isinstance(step, SetNumber) and step.name in numbers)
    return {name: place for name in names if (place := paths.target(numbers[name]))}


def _examples(
    prepared: PreparedCase, unplaced: PreparedCase, all_inputs: list[Inputs], bundle: Bundle, paths: Paths
) -> tuple[ArgumentSource, ...]:
    own = unplaced.named_tensors(prepared.case.inputs)
    origins = {name: path for name, tensor in own.items() if (path := paths.of(tensor))}
    return tuple(
        ExampleWriter(prepared, inputs, bundle, script.RESERVED, origins, paths.of).example()
        for inputs in all_inputs
    )


def _call(prepared: PreparedCase, call: Call, example: int) -> ScriptCall:
    flags = prepared.leaves if call.requires_grad is None else dict.fromkeys(call.requires_grad, True)
    wanted = tuple(name for name in prepared.leaves if flags.get(name))
    targets = tuple(filter(prepared.is_chosen, wanted))
    return ScriptCall(
        call.label, example, call.steps, wanted, targets, call.training, call.mode_source(), call.is_change
    )


def _recipe(
    backend: Backend, backend_spec: BackendSpec, bundle: Bundle, import_path: tuple[Path, ...]
) -> Recipe:
    recipe = backend.recipe()
    if recipe is None:
        fields = backend_spec.name, dict(backend_spec.config), dict(backend_spec.options)
        setup = (
            *(f"sys.path.append({str(folder)!r})" for folder in import_path),
            "from gradgauge.runner.specs import BackendSpec",
            f"backend = BackendSpec{fields!r}.build()",
            "SWITCHES.enter_context(backend.switches())",
        )
        return Recipe(
            "the backend, whose stages are unknown",
            "backend.compile(model, args, kwargs)",
            setup,
            save="program.save(folder_at(path))",
            load="backend.load(folder_at(path))",
            runnable="callable_of(program)",
        )
    if recipe.function:
        call = recipe.compile.replace("function", bundle.expression(recipe.function), 1)
        return replace(recipe, compile=call, function=None)
    return recipe
