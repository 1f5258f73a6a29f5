"""What requires grad, or the mode, changes after warm-up."""

from collections.abc import Iterator
from dataclasses import replace

from gradgauge.probes.context import GIVEN, ProbeContext
from gradgauge.steps.call import Call, Series


def series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    wanted = [name for name, requires_grad in prepared.leaves.items() if requires_grad]

    def with_grad(label: str, names: list[str]) -> Call:
        return replace(GIVEN, label=label, requires_grad=frozenset(names))

    # Each of these also serves as a warm-up, after which the case returns to how it was given.
    opposites = [with_grad("all frozen", [])] if wanted else []
    opposites.append(replace(GIVEN, label="under no_grad", mode="no_grad"))
    for training in sorted({not flag for flag in prepared.training.values()}):
        opposites.append(
            replace(GIVEN, label="in train mode" if training else "in eval mode", training=training)
        )
    others = [replace(GIVEN, label="under inference_mode", mode="inference_mode")]
    if len(wanted) > 1:
        others += [with_grad("some frozen", wanted[::2]), with_grad("the others frozen", wanted[1::2])]
    if len(wanted) < len(prepared.leaves):
        (others if wanted else opposites).append(with_grad("all thawed", list(prepared.leaves)))

    def warmed_up(call: Call) -> list[Call]:
        return [replace(call, label=f"warm-up, {call.label}")] * context.warmup

    # A state is called twice, since an executor may profile the first call and specialise the second.
    changes = [call for change in (*opposites, *others) for call in (change, change)]
    yield Series([*warmed_up(GIVEN), *changes, GIVEN])
    for opposite in opposites:
        yield Series([*warmed_up(opposite), GIVEN, GIVEN, GIVEN], f"after a warm-up {opposite.label}")
