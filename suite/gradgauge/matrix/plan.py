"""From settings to the pairings that they ask for."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gradgauge.base.util import names
from gradgauge.base.util.machine import without_home
from gradgauge.errors import UsageError
from gradgauge.matrix.gpu import means_cuda
from gradgauge.matrix.settings import Settings
from gradgauge.results.rows import BASELINE
from gradgauge.runner.catalog import (
    BUILT_IN,
    Catalog,
    Scenario,
    listed,
    read_yaml,
    resolve_all,
    resolve_probes,
)
from gradgauge.runner.catalog.sources import ScenarioSource
from gradgauge.runner.specs import DEFAULT_TIMEOUT, DEFAULT_WARMUP, DTYPES, BackendSpec, CaseSpec, Pairing


def plan(settings: Settings, catalog: Catalog) -> list[Pairing]:
    scenarios = _scenarios(settings, catalog)
    variants = None
    if settings.variants is not None:
        known = dict.fromkeys(variant for scenario in scenarios for variant in scenario.variants)
        variants = resolve_all("variant", settings.variants, known)
    pairings = [
        pairing
        for scenario in scenarios
        for variant in _variants(scenario, variants)
        for pairing in _pairings(settings, catalog, scenario, variant)
    ]
    if not pairings:
        raise UsageError("These choices leave nothing to run. See `gradgauge list` for what there is.")
    return pairings


def _variants(scenario: Scenario, chosen: tuple[str, ...] | None) -> list[str | None]:
    if not scenario.variants:
        return [None]
    return [variant for variant in scenario.variants if chosen is None or variant in chosen]


def _scenarios(settings: Settings, catalog: Catalog) -> list[Scenario]:
    inline = settings.inline_scenarios

    def scenario(name: str) -> Scenario:
        found = names.find(name, inline)
        return Scenario.of(found, inline[found]) if found else catalog.scenario(name)

    if settings.scenarios is not None and not names.find("all", listed(settings.scenarios)):
        return list({each.name: each for each in map(scenario, listed(settings.scenarios))}.values())
    every = [scenario(name) for name in inline or catalog.files("scenario")]
    return every if settings.scenarios else [each for each in every if each.by_default]


def _cells(
    settings: Settings, catalog: Catalog, scenario: Scenario, variant: str | None, size: str
) -> Mapping[str, tuple[str, ...]]:
    cells = scenario.variant_cells.get(variant or "", scenario.default_cells)
    if settings.backends is not None:
        cells = dict.fromkeys(
            resolve_all("backend", settings.backends, catalog.files("backend")), scenario.probes
        )
    elif scenario.cuda_cells and variant not in scenario.variant_cells and means_cuda(settings.device):
        cells = {**cells, **scenario.cuda_cells}
    probes = scenario.size_probes.get(size) if settings.probes is None else resolve_probes(settings.probes)
    return cells if probes is None else dict.fromkeys(cells, probes)


def _pairings(
    settings: Settings, catalog: Catalog, scenario: Scenario, variant: str | None
) -> Iterator[Pairing]:
    size = names.resolve("size", settings.size, scenario.sizes) if scenario.sizes else settings.size
    labels = {"size": size, "variant": variant, "warmup": settings.warmup, **settings.scenario_options}
    case = CaseSpec(
        source=ScenarioSource.of(scenario, size, variant, settings.scenario_options),
        device=settings.device,
        dtype=None if scenario.keeps_dtype else names.resolve("dtype", settings.dtype, DTYPES),
        seed=settings.seed,
        warmup=settings.warmup or scenario.warmup or DEFAULT_WARMUP,
        use=scenario.use,
        labels={key: value for key, value in labels.items() if value is not None},
    )
    # A report is about the backends of the default cells, and would mislead beside another's fault.
    reported = replace(case, notes=(f"Public report: {scenario.report}",)) if scenario.report else case
    for name, probes in _cells(settings, catalog, scenario, variant, size).items():
        backend = BackendSpec.named(name, {} if name == BASELINE else settings.backend_options, catalog)
        studies = tuple(
            {key: value for key, value in study.items() if key != "backends"}
            for study in scenario.studies
            if backend.name in study.get("backends", [backend.name])
            and (settings.timing or not scenario.timed)
        )
        own = reported if backend.name in scenario.default_cells else case
        pairing = Pairing(own, backend, probes, settings.timing and scenario.timed, studies)
        if probes or studies:
            yield replace(pairing, command=partial(_command, pairing, settings, catalog))


def _defining_experiment(scenario: str, settings: Settings, catalog: Catalog) -> dict[str, Any]:
    """A scenario that a user's experiment defines has no name without it."""
    own = {
        name: path for name, path in catalog.files("experiment").items() if not path.is_relative_to(BUILT_IN)
    }
    defining = {
        name: inline[scenario]
        for name, path in (own.items() if scenario in settings.inline_scenarios else ())
        if scenario in (inline := read_yaml(path, resolve=False).get("inline_scenarios") or {})
    }
    likeliest = sorted(defining, key=lambda name: defining[name] != settings.inline_scenarios[scenario])
    return {"experiment": likeliest[0]} if likeliest else {}


def _command(pairing: Pairing, settings: Settings, catalog: Catalog, probe: str) -> str:
    case = pairing.case
    keys = _defining_experiment(case.source.name, settings, catalog)
    keys |= {"scenario": case.source.name, "backend": pairing.backend.name, "probe": probe}
    keys |= {key: value for key, value in case.labels.items() if key not in settings.scenario_options}
    keys |= {"dtype": settings.dtype, "seed": str(settings.seed), "device": settings.device}
    keys |= {} if settings.timeout == DEFAULT_TIMEOUT else {"timeout": f"{settings.timeout:g}"}
    for group, options in (("scenario", settings.scenario_options), ("backend", pairing.backend.options)):
        keys |= {f"{group}.{key}": json.dumps(value) for key, value in options.items()}
    folders = [word for folder in catalog.folders for word in ("--config-dir", without_home(folder))]
    return shlex.join(["gradgauge", "run", *folders, *(f"{key}={value}" for key, value in keys.items())])
