"""Hydra, set up for the built-in configs and the user's own.

`hydra.main` would read `sys.argv` and turn every failure into exit status 1, so this holds the object
behind it (tried on Hydra 1.3.8).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gradgauge.errors import UsageError
from gradgauge.matrix.overrides import quoted
from gradgauge.matrix.settings import Settings
from gradgauge.runner.catalog import BUILT_IN, Catalog


@dataclass(frozen=True)
class Composer:
    _hydra: Any
    _search_path: str

    def config(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """With Hydra's own node. In multirun mode, a key that is swept keeps its default."""
        return self._hydra.compose_config(
            "config", [self._search_path, *overrides], mode, with_log_configuration=False, from_shell=False
        )

    def multirun(self, overrides: Sequence[str], job: Callable[[DictConfig], Any]) -> list[Any]:
        """What each job returned."""
        batches = self._hydra.multirun(
            "config", job, [self._search_path, *overrides], with_log_configuration=False
        )
        return [run.return_value for batch in batches for run in batch]


@contextmanager
def composer(catalog: Catalog) -> Iterator[Composer]:
    folders = ",".join(quoted(f"file://{folder}") for folder in catalog.folders)
    try:
        with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
            yield Composer(GlobalHydra.instance().hydra, f"hydra.searchpath=[{folders}]")
    except (HydraException, OmegaConfBaseException) as error:
        reason = " ".join((str(error) or str(error.__cause__)).partition("Config search path:")[0].split())
        if "hydra/launcher" in reason:
            reason += '. The joblib and submitit launchers come with: pip install "gradgauge[sweep]"'
        raise UsageError(f"Hydra refuses these overrides: {reason}") from None


def settings_of(config: DictConfig) -> Settings:
    return Settings.of(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))


def compose_settings(overrides: Sequence[str], catalog: Catalog) -> Settings:
    with composer(catalog) as hydra:
        return settings_of(hydra.config(overrides))
