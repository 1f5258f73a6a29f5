"""A composed Hydra config, checked and typed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from gradgauge.errors import UsageError
from gradgauge.runner.releases import Release, parse_releases

Choice = str | list[str] | None


@dataclass(frozen=True)
class Settings:
    """configs/config.yaml gives each key's default and meaning."""

    scenarios: Choice
    backends: Choice
    probes: Choice
    variants: Choice
    size: str
    dtype: str
    seed: Annotated[NonNegativeInt, Field(lt=2**31)]
    device: str
    torch: Any
    warmup: PositiveInt | None
    scenario_options: dict[str, Any]
    backend_options: dict[str, Any]
    inline_scenarios: dict[str, dict[str, Any]]
    timing: bool
    timing_seconds: PositiveFloat
    timeout: PositiveFloat
    workers: PositiveInt | None
    threads: PositiveInt | None
    output: Path | None
    resume: bool | None
    expected: Path | None
    record: bool

    @property
    def releases(self) -> tuple[Release, ...]:
        return () if self.torch is None else parse_releases(self.torch)

    @staticmethod
    def of(config: DictConfig) -> "Settings":
        try:
            return TypeAdapter(Settings).validate_python(OmegaConf.to_container(config, resolve=True))
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"{first['loc'][0]} cannot be {first['input']!r}. {first['msg']}.") from None
