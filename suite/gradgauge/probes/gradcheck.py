"""Eager's own gradient against finite differences: the first of the checks of consistency."""

from collections.abc import Iterator

from gradgauge.probes.consistency import gradients_in_doubt, in_groups
from gradgauge.probes.context import ProbeContext
from gradgauge.steps.call import Series

_FINE = 1e-3


def series(context: ProbeContext) -> Iterator[Series]:
    """One direction through all tensors will do if it agrees closely. Otherwise groups are tried too."""
    whole, trial = gradients_in_doubt(context)
    is_settled = all(slope.outcome == "agrees" and slope.room < _FINE for slope in trial.slopes.values())
    widens = not trial.error
    yield Series(
        [whole] if is_settled and widens else [*in_groups(context, widens), whole], doubts_eager=True
    )
