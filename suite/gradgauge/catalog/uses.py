"""The probes and backends that each use of a model relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradgauge.catalog import resolve_probes
from gradgauge.probes import DEFAULT_PROBES, EAGER_PROBES
from gradgauge.results.rows import BASELINE
from gradgauge.util import names

DEFAULT_BACKENDS = (BASELINE, "aot_eager", "inductor", "joint_inductor")
_TRAINING = ("first_order", "switch", "reshape", "layout", "state", "training", "autocast")


@dataclass(frozen=True)
class Use:
    probes: tuple[str, ...]
    backends: tuple[str, ...] = DEFAULT_BACKENDS

    def probes_for(self, backend: str) -> tuple[str, ...]:
        """A backend that no probe fits keeps them all, so that its cells say why."""
        fitting = tuple(probe for probe in self.probes if backend == BASELINE or probe not in EAGER_PROBES)
        return fitting or self.probes

    def eager_alone(self, backends: Sequence[str]) -> tuple[str, ...]:
        """The probes that need eager, where it is not among these backends."""
        is_left_out = BASELINE not in backends and not set(self.probes) <= set(EAGER_PROBES)
        return tuple(probe for probe in self.probes if probe in EAGER_PROBES and is_left_out)


USES = {
    "training": Use(_TRAINING, (BASELINE, "inductor", "joint_inductor")),
    "derivatives": Use(
        (*_TRAINING, "second_order", "forward_mode", "consistency"), (BASELINE, "inductor", "joint_inductor")
    ),
    "per-sample": Use(("first_order", "vmap_grad", "reshape", "state")),
    "deployment": Use(
        ("first_order", "reshape", "layout", "reload"),
        (BASELINE, "jit_script", "jit_trace", "export", "joint_inductor"),
    ),
}


def resolve_use(use: str | None, probes: str | Iterable[str] | None) -> Use:
    """Probes that are named beside a use are added to its own."""
    named = () if probes is None else resolve_probes(probes)
    if use is not None:
        found = USES[names.resolve("use", str(use), USES)]
        return Use(tuple(dict.fromkeys((*found.probes, *named))), found.backends)
    if named and set(named) <= set(EAGER_PROBES):
        return Use(named, (BASELINE,))
    return Use(DEFAULT_PROBES if probes is None else named)
