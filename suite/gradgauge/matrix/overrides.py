"""Overrides as people type them, put into the form that Hydra takes."""

import re
from collections.abc import Sequence

from hydra.core.config_store import ConfigStore

from gradgauge.base.util import names
from gradgauge.errors import UsageError
from gradgauge.runner.catalog import BUILT_IN, Catalog, read_yaml
from gradgauge.runner.releases import parse_releases

# To Hydra `scenario=` would pick one file of a group, but a run takes many scenarios and many backends.
_PLURALS = {"scenario": "scenarios", "backend": "backends", "probe": "probes", "variant": "variants"}
_PATHS = ("output", "expected")
_OVERRIDE = re.compile(r"(?P<prefix>[+~]*)(?P<head>[\w-]+)(?P<rest>[./][^=]*)?=(?P<value>.*)", re.DOTALL)


def quoted(text: str) -> str:
    """Text that Hydra's grammar and OmegaConf's interpolation both leave alone."""
    escaped = re.sub(
        r"(\\*)('|$)", lambda found: found[1] * 2 + (found[2] and "\\'"), text.replace("${", r"\${")
    )
    return f"'{escaped}'"


def for_hydra(typed: Sequence[str], catalog: Catalog, *, is_sweep: bool) -> list[str]:
    keys = [*read_yaml(BUILT_IN / "config.yaml").keys() - {"defaults"}, *_PLURALS, "experiment"]
    return [_rewritten(override, sorted(keys), catalog, is_sweep) for override in typed]


def _rewritten(override: str, keys: list[str], catalog: Catalog, is_sweep: bool) -> str:
    parts = _OVERRIDE.fullmatch(override)
    if parts is None:
        raise UsageError(f"{override!r} is no override. Write KEY=VALUE, as in scenario=forces.")
    key, rest, value = names.resolve("key", parts["head"], keys), parts["rest"] or "", parts["value"]
    if key == "hydra":
        return f"{parts['prefix']}{key}{rest}={value}"
    if rest:
        return f"++{key}{'_options' if key in ('scenario', 'backend') else ''}{rest}={value}"
    if key == "experiment":
        value = ",".join(_experiment(name, keys, catalog) for name in value.split(","))
    elif key == "torch" and value.strip() != "null":
        # In quotes, or Hydra would read 2.10 as the number 2.1.
        listed = ",".join(quoted(str(each)) for each in parse_releases(re.sub(r"""[][ '"]""", " ", value)))
        value = listed if is_sweep and not value.startswith("[") else f"[{listed}]"
    elif key in _PATHS and not value.startswith(("'", '"')):
        value = quoted(value)
    key = _PLURALS.get(key, key)
    if key in _PLURALS.values() and "," in value and not is_sweep and not value.startswith("["):
        value = f"[{value}]"
    return f"{key}={value}"


def _experiment(typed: str, keys: list[str], catalog: Catalog) -> str:
    """Its name to Hydra.

    A user's file is read here and handed over. Hydra would pass over one that has a built-in's name, a
    misspelt key, or anything but `# @package _global_` at its top.
    """
    files = catalog.files("experiment")
    name = names.resolve("experiment", typed, files)
    if files[name].is_relative_to(BUILT_IN):
        return name
    given = read_yaml(files[name], resolve=False)
    if not given:
        raise UsageError(f"{files[name]} is empty. Give it keys, as in `scenario: pinn`.")
    spelt = (names.resolve(f"key in {files[name].name}:", key, [*keys, "defaults"]) for key in given)
    node = {_PLURALS.get(key, key): value for key, value in zip(spelt, given.values(), strict=True)}
    ConfigStore.instance().store(f"own_{name}", node, group="experiment", package="_global_")
    return f"own_{name}"
