"""What to run, as plain values that can be sent to a worker."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from gradgauge.errors import UsageError, summarise
from gradgauge.probes import AUTOCAST_DTYPES
from gradgauge.results.rows import BASELINE
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import Source, locate
from gradgauge.runner.catalog.uses import Use

if TYPE_CHECKING:
    from gradgauge.backends.base import Backend
    from gradgauge.case.prepared import PreparedCase

DEFAULT_WARMUP = 3
DEFAULT_TIMEOUT = 900.0
DTYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass(frozen=True)
class CaseSpec:
    """A case at one set of params. Without a device or dtype, it keeps its own.

    Attributes:
        labels: The params that only name what `source` already holds, such as its size.
        notes: Added to each of its cells.
        autocast: The dtypes that the probe of that name tries. Under a single one, the step is timed too.
    """

    source: Source
    device: str | None = None
    dtype: str | None = None
    seed: int = 0
    warmup: int = DEFAULT_WARMUP
    labels: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    autocast: tuple[str, ...] = AUTOCAST_DTYPES
    use: str | None = None

    def prepare(self) -> "PreparedCase":
        import torch

        from gradgauge.base.util.devices import resolve_device
        from gradgauge.base.util.seeding import seed_everything
        from gradgauge.case.prepared import prepare

        device = resolve_device(self.device) if self.device else None
        seed_everything(self.seed)
        case = self.source.load()
        torch.set_grad_enabled(True)  # an inference script may have turned it off for good
        return prepare(case, device, getattr(torch, self.dtype) if self.dtype else None)


@dataclass(frozen=True)
class BackendSpec:
    """A backend by its YAML, or one of the user's own objects.

    Attributes:
        options: What the user set beyond the YAML; these are part of a row's params.
        own: Gives the user's backend or compile function.
    """

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    own: Callable[[], Any] | None = None

    @classmethod
    def named(
        cls, name: str, options: Mapping[str, Any] | None = None, catalog: Catalog | None = None
    ) -> "BackendSpec":
        return cls(*(catalog or Catalog()).backend(name), dict(options or {}))

    def build(self) -> "Backend":
        from gradgauge.backends.base import Backend
        from gradgauge.backends.function import CompileFunction

        options = {**self.config, **self.options}
        target = self.own() if self.own else locate(options.pop("_target_"))
        if isinstance(target, Backend):
            return target
        if not (isinstance(target, type) and issubclass(target, Backend)):
            return CompileFunction(target, **options)
        try:
            return target(**options)
        except Exception as error:
            raise UsageError(
                f"The backend {self.name} refuses its options {options}: {summarise(error)}. "
                "Remove or correct them."
            ) from None


@dataclass(frozen=True)
class Pairing:
    """One case and one backend, with what to find out about them.

    Attributes:
        studies: Functions that take further measurements, as `_target_` and arguments.
        command: Repeats one cell, given its probe.
        past_faults: The probes whose cells are judged to their end, and not only up to a silent fault.
    """

    case: CaseSpec
    backend: BackendSpec
    probes: tuple[str, ...]
    timed: bool = True
    studies: tuple[Mapping[str, Any], ...] = ()
    command: Callable[[str], str] | None = None
    past_faults: tuple[str, ...] = ()

    def identity(self, device: str) -> dict[str, Any]:
        """The fields that all its rows share."""
        case = self.case
        dtype = {"dtype": case.dtype} if case.dtype else {}
        params = {**case.labels, **dtype, "seed": case.seed, "device": device}
        if len(case.autocast) == 1:
            params["autocast"] = case.autocast[0]
        if self.backend.options:
            params["options"] = dict(self.backend.options)
        return {"scenario": case.source.name, "backend": self.backend.name, "params": params}


def pairings_for(use: Use, case: CaseSpec, backends: Sequence[BackendSpec], timed: bool) -> list[Pairing]:
    case = replace(case, autocast=use.autocast)
    pairings = [Pairing(case, backend, use.probes_for(backend.name), timed) for backend in backends]
    alone = use.eager_alone([backend.name for backend in backends])
    return [*([Pairing(case, BackendSpec.named(BASELINE), alone, timed=False)] if alone else []), *pairings]
