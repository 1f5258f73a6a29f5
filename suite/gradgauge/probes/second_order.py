"""Gradients of gradients, for all tensors together and for each alone.

A backend may refuse the whole and still answer a part wrongly.
"""

from collections.abc import Iterator

from gradgauge.probes.context import NoAnswer, ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Forward, Grad

_MOST_ALONE = 8
_CALLS_FOR_ALL = 3  # TorchScript optimises the forward on the second call, and the backward on the third


def _call(label: str, wrt: tuple[str, ...] | None) -> Call:
    first = Grad(to="first", create_graph=True)
    return Call(label, (Forward(), first, Grad(of="first", wrt=wrt, what="second derivative")))


def series(context: ProbeContext) -> Iterator[Series]:
    targets = context.prepared.targets
    if not (targets and context.outputs):
        raise NoAnswer("no output requires grad, so there is no second derivative")
    calls = [_call("for all tensors", None)] * _CALLS_FOR_ALL
    if len(targets) > 1:
        arguments = [name for name in targets if name in context.prepared.arguments]
        parameters = [name for name in targets if name not in arguments]
        alone = (*evenly_spaced(arguments, 2 * _MOST_ALONE), *evenly_spaced(parameters, _MOST_ALONE))
        calls += [_call(f"for {name} alone", (name,)) for name in alone]
    yield Series(calls)
