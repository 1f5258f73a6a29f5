"""How much of a model an engine would take, and in how many pieces, so that both can be swept and tracked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gradgauge.backends.base import Backend
from gradgauge.case import Case
from gradgauge.case.prepared import PreparedCase
from gradgauge.deploying.dry_run import partition
from gradgauge.engines import find_engine
from gradgauge.engines.segmented import SegmentedEngine
from gradgauge.errors import Unavailable
from gradgauge.runner.catalog import listed
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.scenarios.figure import Figure


@dataclass(frozen=True)
class _ToSplit(Case):
    """Carries the scenario's keys to its study."""

    model: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)


def case(model: str, engine: str, torch_executed_ops: Any = (), **settings: Any) -> Case:
    """`model` is a scenario or a case file. The other keys are those of `gradgauge.partition`."""
    found = find_engine(engine)
    if isinstance(found, SegmentedEngine) and (reason := found.missing_library()):
        raise Unavailable(reason)
    source = resolve_source(model)
    given = {key: value for key, value in settings.items() if value is not None}
    given.update(engine=engine, torch_executed_ops=listed(torch_executed_ops or ()))
    return _ToSplit(**vars(source.load()), model=source.name, settings=given)


def split(prepared: PreparedCase, backend: Backend) -> Iterator[Figure]:
    asked = prepared.case
    assert isinstance(asked, _ToSplit)
    model_copy = prepared.original.copy()
    inputs = prepared.arguments_for(model_copy, prepared.inputs, lambda tensor: tensor)
    with model_copy.installed():
        placed = replace(
            asked, fn=model_copy.fn, loss=model_copy.loss, args=inputs.args, kwargs=inputs.kwargs
        )
        result = partition(placed, **asked.settings)
    document = {"case": asked.model, **result.document()}
    where = f"{asked.model}'s ops are in {document['engine']} on the {document['route']} route"
    yield Figure(
        "coverage", 100 * result.coverage, "%", f"{result.coverage:.1%} of {where}.", {"partition": document}
    )
    for name, segments in result.graphs.items():
        engines = sum(segment.target == "engine" for segment in segments)
        sentence = f"Segments in the {name} graph: {len(segments)}, of which in an engine: {engines}."
        yield Figure(f"{name}_segments", len(segments), "segments", sentence)
    if asked.settings.get("build"):
        failures = [str(segment.failure) for segment in result.segments if segment.built is False]
        yield Figure(
            "failed_builds", len(failures), "segments", failures[0] if failures else "Every engine builds."
        )
