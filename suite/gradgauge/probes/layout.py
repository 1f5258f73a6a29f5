"""The same values in other memory, for arguments and for cotangents."""

from collections.abc import Iterator

from torch import Tensor

from gradgauge.base.objects import pytree
from gradgauge.probes.context import GIVEN, ProbeContext
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Backward, Forward
from gradgauge.steps.standalone import changed_tensor

_FOR_ARGUMENTS = ("channels-last", "transposed", "sliced", "offset", "expanded")
_FOR_COTANGENTS = (*_FOR_ARGUMENTS, "narrowed", "constant")


def series(context: ProbeContext) -> Iterator[Series]:
    yield Series([*context.warmed_up, *in_other_layouts(context), GIVEN])


def in_other_layouts(
    context: ProbeContext, one_sided: bool = False, of_arguments: bool = True
) -> Iterator[Call]:
    for layout in _FOR_COTANGENTS if context.outputs else ():
        yield Call(f"{layout} cotangents", (Forward(), Backward(change=layout, one_sided=one_sided)))
    tensors = [x.detach() for x in pytree.tensors(context.prepared.inputs)]
    seen: list[object] = [[None] * len(tensors)]
    for layout in _FOR_ARGUMENTS if of_arguments else ():  # each new geometry costs a recompile
        changed = [(x, changed_tensor(x, layout)) for x in tensors]
        geometry = [None if y is x or _place(y) == _place(x) else _place(y) for x, y in changed]
        if geometry not in seen:
            seen.append(geometry)
            steps = Forward(change=layout, one_sided=one_sided), Backward()
            yield Call(f"{layout} arguments", steps, invented=layout == "expanded")


def _place(tensor: Tensor) -> object:
    return tensor.stride(), tensor.storage_offset()
