"""The benchmarks for the Hydra configs, or for a user's case files, to be put in a module's globals."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gradgauge.errors import UsageError
from gradgauge.history.benchmarks import Benchmark, benchmarks_of, partition_benchmark
from gradgauge.history.forking import preload_in_asv_server
from gradgauge.history.tracked import Tracked
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.plan import plan
from gradgauge.results.rows import BASELINE
from gradgauge.runner.catalog import Catalog, resolve_all, resolve_probes
from gradgauge.runner.catalog.sources import FileSource
from gradgauge.runner.catalog.uses import DEFAULT_BACKENDS
from gradgauge.runner.specs import DEFAULT_TIMEOUT, BackendSpec, CaseSpec, Pairing


def matrix_benchmarks(
    *selections: Sequence[str], config_dir: str | os.PathLike[str] | None = None
) -> dict[str, Benchmark]:
    """Track the cells that `gradgauge run` would run, for each list of overrides.

    Scenarios and backends in `config_dir` are read from there at every commit, as asv reads benchmarks.
    """
    catalog = Catalog((Path(config_dir).resolve(),) if config_dir else ())
    found: dict[tuple[str, str], Tracked] = {}
    for overrides in selections or [()]:
        # A series must not move to a GPU unasked.
        settings = compose_settings(for_hydra(["device=cpu", *overrides], catalog, is_sweep=False), catalog)
        if settings.releases:
            raise UsageError("asv chooses the release of torch. Name it in the `matrix` of asv.conf.json.")
        for pairing in plan(settings, catalog):
            pairing = replace(pairing, studies=(), command=None)
            tracked = Tracked(pairing, settings.timeout, settings.timing_seconds, catalog.import_path)
            key = tracked.row.case_label, pairing.backend.name
            if earlier := found.get(key):
                if earlier.version != tracked.version:
                    raise UsageError(
                        f"{' with '.join(key)} is selected twice, with different settings. "
                        "Give one of them a scenario file of its own."
                    )
                probes = tuple(dict.fromkeys([*earlier.pairing.probes, *pairing.probes]))
                tracked = replace(earlier, pairing=replace(earlier.pairing, probes=probes))
            found[key] = tracked
    judged = [tracked for tracked in found.values() if tracked.pairing.probes]
    return _named(judged, split=[tracked for tracked in judged if tracked.pairing.timed])


def case_benchmarks(
    *files: str,
    backends: str | Iterable[str] = DEFAULT_BACKENDS,
    probes: str | Iterable[str] = "all",
    device: str | None = None,
    timing: bool = True,
    partitions: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> dict[str, Benchmark]:
    """Track case files, as `FILE` or `FILE:FUNCTION` from the repository's root.

    Each is read from the commit that asv has checked out.
    """
    names = resolve_all("backend", backends, Catalog().files("backend"))
    if not (files and names and resolve_probes(probes)):
        raise UsageError("case_benchmarks needs at least one case file, one backend and one probe.")
    cases = [CaseSpec(_in_checkout(typed), device) for typed in files]
    pairings = [
        Pairing(case, BackendSpec.named(name), resolve_probes(probes), timing)
        for case in cases
        for name in names
    ]
    all_tracked = [Tracked(pairing, timeout, timing_seconds=1.0) for pairing in pairings]
    return _named(all_tracked, split=all_tracked if partitions else [])


def _in_checkout(typed: str) -> FileSource:
    file, _, function = typed.partition(":")
    if Path(file).is_absolute():
        raise UsageError(f"{file} would be the same at every commit. Give it from the repository's root.")
    # An `existing` environment has no checkout, and runs the working tree.
    environment = os.environ.get("ASV_ENV_DIR")
    root = Path(environment, "project") if environment else Path(os.environ.get("ASV_CONF_DIR", "."))
    return FileSource(root.resolve() / file, function or "case", typed)


def _named(all_tracked: Sequence[Tracked], split: Sequence[Tracked]) -> dict[str, Benchmark]:
    benchmarks = [benchmark for tracked in all_tracked for benchmark in benchmarks_of(tracked)]
    # A split does not depend on the backend, so each scenario has one: that of its first variant.
    for tracked in {tracked.row.scenario: tracked for tracked in reversed(split)}.values():
        in_eager = replace(tracked.pairing, backend=BackendSpec(BASELINE))
        benchmarks.append(partition_benchmark(replace(tracked, pairing=in_eager)))
    named: dict[str, Benchmark] = {}
    for benchmark in benchmarks:
        name = vars(benchmark)["benchmark_name"]
        if named.setdefault(name, benchmark) is not benchmark:
            raise UsageError(f"Two cases would both be tracked as {name}. Rename one of them.")
    preload_in_asv_server()
    return named
