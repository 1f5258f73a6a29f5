"""The probes and backends that each use of a model relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gradgauge.base.util import names
from gradgauge.errors import UsageError
from gradgauge.probes import AUTOCAST_DTYPES, DEFAULT_PROBES, EAGER_PROBES
from gradgauge.results.rows import BASELINE
from gradgauge.results.uses import PROBES_OF_USE
from gradgauge.runner.catalog import resolve_probes

DEFAULT_BACKENDS = (BASELINE, "aot_eager", "inductor", "joint_inductor")
_WITH_INDUCTOR = (BASELINE, "inductor", "joint_inductor")


@dataclass(frozen=True)
class Use:
    probes: tuple[str, ...]
    backends: tuple[str, ...] = DEFAULT_BACKENDS
    autocast: tuple[str, ...] = AUTOCAST_DTYPES

    def probes_for(self, backend: str) -> tuple[str, ...]:
        """A backend that no probe fits keeps them all, so that its cells say why."""
        fitting = tuple(probe for probe in self.probes if backend == BASELINE or probe not in EAGER_PROBES)
        return fitting or self.probes

    def eager_alone(self, backends: Sequence[str]) -> tuple[str, ...]:
        """The probes that need eager, where it is not among these backends."""
        is_left_out = BASELINE not in backends and not set(self.probes) <= set(EAGER_PROBES)
        return tuple(probe for probe in self.probes if probe in EAGER_PROBES and is_left_out)


USES = {
    "training": Use((*PROBES_OF_USE["training"], "gradcheck"), _WITH_INDUCTOR),
    "derivatives": Use((*PROBES_OF_USE["derivatives"], "consistency"), _WITH_INDUCTOR),
    "per-sample": Use(PROBES_OF_USE["per-sample"]),
    "deployment": Use(
        PROBES_OF_USE["deployment"], (BASELINE, "jit_script", "jit_trace", "export", "joint_inductor")
    ),
}


def resolve_autocast(precision: object) -> tuple[str, ...]:
    """The dtypes that a name or a `torch.dtype` stands for."""
    choices = {"none": (), **{dtype: (dtype,) for dtype in AUTOCAST_DTYPES}, "both": AUTOCAST_DTYPES}
    return choices[names.resolve("autocast", str(precision).removeprefix("torch."), choices)]


def resolve_use(
    use: str | None,
    probes: str | Iterable[str] | None,
    skip: str | Iterable[str] | None = None,
    autocast: object = None,
) -> Use:
    """Probes that are named beside a use are added to its own. A precision adds `autocast` to a whole use."""
    found, skipped = _chosen(use, probes), set(resolve_probes(skip or ()))
    if autocast is not None and (dtypes := resolve_autocast(autocast)):
        added = ("autocast",) * (use is not None or probes is None)
        found = replace(found, probes=tuple(dict.fromkeys((*found.probes, *added))), autocast=dtypes)
    elif autocast is not None:
        skipped.add("autocast")
    if found.probes and skipped.issuperset(found.probes):
        raise UsageError("Every probe is skipped, so nothing would be judged. Skip fewer, or name more.")
    return replace(found, probes=tuple(probe for probe in found.probes if probe not in skipped))


def _chosen(use: str | None, probes: str | Iterable[str] | None) -> Use:
    named = () if probes is None else resolve_probes(probes)
    if use is not None:
        found = USES[names.resolve("use", str(use), USES)]
        return Use(tuple(dict.fromkeys((*found.probes, *named))), found.backends)
    if named and set(named) <= set(EAGER_PROBES):
        return Use(named, (BASELINE,))
    return Use(DEFAULT_PROBES if probes is None else named)
