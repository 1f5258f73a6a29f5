"""Where a case comes from. A source is small and needs no torch; each worker loads it for itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gradgauge.base.util import names
from gradgauge.case import Case
from gradgauge.case.loading import as_case, load_case
from gradgauge.errors import Unavailable, UsageError, case_failure, summarise
from gradgauge.runner.catalog import Catalog, Scenario, inline_scenarios


class Source(Protocol):
    @property
    def name(self) -> str: ...

    def load(self) -> Case: ...


@dataclass(frozen=True)
class FileSource:
    """A case file. `typed` is the path as the user gave it, for commands that repeat a cell."""

    path: Path
    function: str
    typed: str

    @property
    def name(self) -> str:
        return self.path.stem if self.function == "case" else f"{self.path.stem}:{self.function}"

    def load(self) -> Case:
        return load_case(self.path, self.function)


def locate(target: str) -> Callable[..., Any]:
    """The object that a `_target_` names."""
    from hydra.utils import get_object

    try:
        return get_object(target)
    except Exception as error:
        raise UsageError(
            f"Cannot import the _target_ {target!r} ({summarise(error.__cause__ or error)}). "
            "Check its spelling, and keep its module in the config folder or on PYTHONPATH."
        ) from None


@dataclass(frozen=True)
class ScenarioSource:
    name: str
    call: Mapping[str, Any]

    @classmethod
    def of(
        cls,
        scenario: Scenario,
        size: str = "small",
        variant: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "ScenarioSource":
        sized = scenario.sizes[names.resolve("size", size, scenario.sizes)] if scenario.sizes else {}
        varied = scenario.variants[variant] if variant else next(iter(scenario.variants.values()), {})
        return cls(scenario.name, {**scenario.call, **sized, **varied, **(options or {})})

    def load(self) -> Case:
        arguments = dict(self.call)
        make = locate(arguments.pop("_target_"))
        try:
            return as_case(make(**arguments), f"The scenario {self.name}")
        except (UsageError, Unavailable):
            raise
        except Exception as error:
            raise case_failure(f"The scenario {self.name}", error) from error


def resolve_source(typed: str, catalog: Catalog | None = None) -> FileSource | ScenarioSource:
    """Read `FILE`, `FILE:FUNCTION`, `SCENARIO` or `SCENARIO:VARIANT`."""
    catalog = catalog or Catalog()
    head, colon, tail = typed.rpartition(":")
    if not (colon and tail.replace("-", "_").isidentifier()) or Path(typed).is_file():
        head, tail = typed, ""
    path = Path(head).expanduser()
    if path.is_file():
        return FileSource(path.resolve(), tail or "case", typed)
    scenarios = [*catalog.files("scenario"), *inline_scenarios()]
    if names.find(head, scenarios):
        scenario = catalog.scenario(head)
        return ScenarioSource.of(
            scenario, variant=names.resolve("variant", tail, scenario.variants) if tail else None
        )
    problem = "is a folder" if path.is_dir() else "does not exist"
    neighbours = [str(path.with_name(file.name)) for file in path.parent.glob("*.py")] if path.name else []
    raise UsageError(
        f"The case file {head} {problem}.{names.suggestion(head, [*neighbours, *scenarios])} "
        "Give a Python file that defines case(), or a scenario from `gradgauge list`."
    )
