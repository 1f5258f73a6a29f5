"""The scenarios and backends that YAML files define. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import PositiveInt, TypeAdapter, ValidationError

from gradgauge.base.util import names
from gradgauge.errors import UsageError
from gradgauge.probes import DEFAULT_PROBES, PROBES
from gradgauge.results.rows import BASELINE
from gradgauge.results.uses import PROBES_OF_USE

BUILT_IN = Path(str(files("gradgauge.configs") / "config.yaml")).parent
_SUFFIXES = (".yaml", ".yml")
_PLAIN_KEYS = {
    "warmup": PositiveInt,
    "report": str,
    "summary": str,
    "by_default": bool,
    "timed": bool,
    "keeps_dtype": bool,
}
_UNSPECIFIED_CELLS = (BASELINE, "aot_eager")


def read_yaml(path: Path, *, resolve: bool = True) -> dict[str, Any]:
    """Without `resolve`, each `${...}` stays as it is."""
    try:
        with path.open("rb") as file:
            content = OmegaConf.to_container(OmegaConf.load(file), resolve=resolve)
    except (OSError, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        reason = " ".join(str(error).split()).replace(f' in "{path}",', " at")
        raise UsageError(
            f"Cannot read {path}: {reason}. Save it as YAML in UTF-8, indented with spaces."
        ) from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold keys and values, not a list.")
    return {str(key): value for key, value in content.items()}


def _with_target(kind: str, name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config.get("_target_"), str):
        raise UsageError(
            f"The {kind} {name!r} has no _target_. Add a line such as `_target_: my_module.name`."
        )
    return dict(config)


def _take_plain_keys(scenario: str, config: dict[str, Any]) -> dict[str, Any]:
    """An empty value is the default, and a quoted "false" is false."""
    taken: dict[str, Any] = {}
    for key, kind in _PLAIN_KEYS.items():
        if (value := config.pop(key, None)) is not None:
            try:
                taken[key] = TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                remedy = error.errors()[0]["msg"]
                raise UsageError(
                    f"In the scenario {scenario!r}, {key} cannot be {value!r}. {remedy}."
                ) from None
    return taken


@dataclass(frozen=True)
class Scenario:
    """A named case with its sizes and its probes.

    Attributes:
        call: The `_target_` that makes the case, with its arguments.
        sizes: Further arguments for each size.
        variants: Further arguments for each variant.
        size_probes: The probes of those sizes that have their own.
        probes: The probes that suit it.
        use: What people do with it. Only the probes of this use decide whether a backend is right for it.
        summary: A sentence that says what it is.
        default_cells: The probes for each backend, where the user chooses no backend.
        variant_cells: The `default_cells` of those variants that have their own.
        cuda_cells: What a GPU adds to the scenario's own `default_cells`.
        studies: Functions that take further measurements, each with its `_target_` and its `backends`.
        warmup: The calls before a switch.
        report: The public report of a known fault.
        by_default: Whether a run that names no scenario includes it.
        timed: Whether its step is timed. If not, its studies run even with `timing=false`.
        keeps_dtype: Its tensors' dtypes are the point, so the `dtype` key leaves them alone.
    """

    name: str
    call: Mapping[str, Any]
    sizes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    variants: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    probes: tuple[str, ...] = DEFAULT_PROBES
    default_cells: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    variant_cells: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    studies: tuple[Mapping[str, Any], ...] = ()
    warmup: int | None = None
    report: str | None = None
    by_default: bool = True
    timed: bool = True
    keeps_dtype: bool = False
    cuda_cells: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    size_probes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    use: str | None = None
    summary: str | None = None

    @classmethod
    def of(cls, name: str, config: Mapping[str, Any]) -> "Scenario":
        call = _with_target("scenario", name, config)
        try:
            use = (named := call.pop("for_use", None)) and names.resolve("use", str(named), PROBES_OF_USE)
            probes = resolve_probes(call.pop("probes", PROBES_OF_USE[use] if use else DEFAULT_PROBES))
            cells = call.pop("default_cells", None) or list(_UNSPECIFIED_CELLS)
            cells = dict.fromkeys(cells, probes) if isinstance(cells, list) else cells
            sizes = {size: dict(given or {}) for size, given in call.pop("sizes", {}).items()}
            variants = {variant: dict(given or {}) for variant, given in call.pop("variants", {}).items()}
            own_cells = {
                key: given.pop("default_cells") for key, given in variants.items() if "default_cells" in given
            }
            return cls(
                name=name,
                size_probes={
                    key: resolve_probes(x.pop("probes")) for key, x in sizes.items() if "probes" in x
                },
                sizes=sizes,
                use=use or None,
                variants=variants,
                probes=probes,
                default_cells=_resolve_cells(cells),
                cuda_cells=_resolve_cells(call.pop("cuda_cells", None) or {}),
                variant_cells={variant: _resolve_cells(own) for variant, own in own_cells.items()},
                studies=tuple(_with_target("study of", name, study) for study in call.pop("studies", ())),
                **_take_plain_keys(name, call),
                call=call,
            )
        except UsageError:
            raise
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f"The scenario {name!r} is malformed. Give sizes, variants, default_cells and cuda_cells as "
                "mappings, and probes and studies as lists."
            ) from None


def listed(chosen: str | Iterable[str]) -> list[str]:
    """Names from a list, or from text with commas."""
    parts = [chosen] if isinstance(chosen, str) else chosen
    return [name.strip() for part in parts for name in str(part).split(",") if name.strip()]


def resolve_all(kind: str, chosen: str | Iterable[str], known: Iterable[str]) -> tuple[str, ...]:
    """The known spelling of each name, once. `all` stands for every one."""
    known, wanted = list(known), listed(chosen)
    if names.find("all", wanted):
        return tuple(known)
    return tuple(dict.fromkeys(names.resolve(kind, name, known) for name in wanted))


def resolve_probes(chosen: str | Iterable[str]) -> tuple[str, ...]:
    """`all` keeps the meaning that released programs rely on: the default probes."""
    wanted = [
        each for name in listed(chosen) for each in (DEFAULT_PROBES if names.find("all", [name]) else [name])
    ]
    return resolve_all("probe", wanted, PROBES)


def _resolve_cells(cells: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {backend: resolve_probes(chosen) for backend, chosen in cells.items()}


@dataclass(frozen=True)
class Catalog:
    """The built-in configs, under those in the user's own folders."""

    folders: tuple[Path, ...] = ()

    @property
    def import_path(self) -> tuple[Path, ...]:
        """Where the modules that the user's `_target_`s name may lie."""
        return (
            (*self.folders, *(folder.parent for folder in self.folders), Path.cwd()) if self.folders else ()
        )

    def files(self, group: str) -> dict[str, Path]:
        found = {
            path.stem: path
            for folder in (BUILT_IN, *reversed(self.folders))
            for path in (folder / group).glob("[!.]*")
            if path.suffix.lower() in _SUFFIXES
        }
        return dict(sorted(found.items(), key=lambda entry: (entry[0] != BASELINE, entry[0])))

    def _config(self, group: str, name: str) -> tuple[str, dict[str, Any]]:
        known = self.files(group)
        name = names.resolve(group, name, known)
        return name, read_yaml(known[name])

    def scenario(self, name: str) -> Scenario:
        if not names.find(name, self.files("scenario")) and (found := names.find(name, inline_scenarios())):
            return Scenario.of(found, inline_scenarios()[found])
        return Scenario.of(*self._config("scenario", name))

    def backend(self, name: str) -> tuple[str, dict[str, Any]]:
        name, config = self._config("backend", name)
        return name, _with_target("backend", name, config)


@cache
def known_faults() -> dict[str, Any]:
    return read_yaml(BUILT_IN / "experiment" / "known_faults.yaml")["inline_scenarios"]


def inline_scenarios() -> dict[str, Any]:
    """Those that the built-in experiments define, which can be named without their experiment."""
    return known_faults() | read_yaml(BUILT_IN / "experiment" / "models.yaml")["inline_scenarios"]
