"""The forward inside autocast and the backward outside it, turned on and off."""

from collections.abc import Iterator
from dataclasses import replace

from gradgauge.probes.context import GIVEN, ProbeContext
from gradgauge.steps.call import Series


def series(context: ProbeContext) -> Iterator[Series]:
    under = [
        replace(GIVEN, label=f"under {dtype} autocast", autocast=(context.prepared.device.type, dtype))
        for dtype in context.autocast
    ]
    # A state is called twice, since an executor may profile the first call and specialise the second.
    yield Series([*context.warmed_up, *(call for each in under for call in (each, each, GIVEN))])
    yield Series([*under[:1] * context.warmup, GIVEN, GIVEN], "after a warm-up under autocast")
