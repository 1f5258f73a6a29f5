"""What requires grad, or the mode, changes after warm-up."""

from collections.abc import Iterator
from dataclasses import replace

from gradgauge.probes.context import ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD


def series(context: ProbeContext) -> Iterator[Series]:
    prepared = context.prepared
    given = Call("as given", FORWARD_AND_BACKWARD)
    wanted = [name for name, requires_grad in prepared.leaves.items() if requires_grad]

    def with_grad(label: str, names: list[str]) -> Call:
        return replace(given, label=label, requires_grad=frozenset(names))

    # Each of these also serves as a warm-up, after which the case returns to how it was given.
    opposites = [with_grad("all frozen", [])] if wanted else []
    opposites.append(replace(given, label="under no_grad", mode="no_grad"))
    for training in sorted({not flag for flag in prepared.training.values()}):
        opposites.append(
            replace(given, label="in train mode" if training else "in eval mode", training=training)
        )
    others = [replace(given, label="under inference_mode", mode="inference_mode")]
    if len(wanted) > 1:
        others += [with_grad("some frozen", wanted[::2]), with_grad("the others frozen", wanted[1::2])]
    if len(wanted) < len(prepared.leaves):
        (others if wanted else opposites).append(with_grad("all thawed", list(prepared.leaves)))

    def warmed_up(call: Call) -> list[Call]:
        return [replace(call, label=f"warm-up, {call.label}")] * context.warmup

    # A state is called twice, since an executor may profile the first call and specialise the second.
    changes = [call for change in (*opposites, *others) for call in (change, change)]
    yield Series([*warmed_up(given), *changes, given])
    for opposite in opposites:
        yield Series([*warmed_up(opposite), given, given, given], f"after a warm-up {opposite.label}")
