"""Gradients of gradients.

A backend may refuse the whole and still answer a part wrongly, so each tensor is also asked for alone.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gradgauge.probes.base import NoAnswer, ProbeContext, Series, spread
from gradgauge.probes.ways import Way, only, pull_back, record_all
from gradgauge.steps.call import Call, Tape

_MOST_ALONE = 8
_CALLS_FOR_ALL = 3  # TorchScript optimises the forward on the second call, and the backward on the third


def _twice(second_for: Collection[str] | None) -> Way:
    def differentiate(tape: Tape) -> None:
        first = pull_back(tape, tape.forward(), tape.targets, create_graph=True)
        record_all(tape, "gradient", first)
        live = {
            f"gradient for {name}": gradient
            for name, gradient in first.items()
            if gradient is not None and gradient.requires_grad
        }
        record_all(tape, "second derivative", pull_back(tape, live, only(tape.targets, second_for)))

    return differentiate


def all_series(context: ProbeContext) -> Iterator[Series]:
    targets = context.prepared.targets
    if not (targets and context.outputs):
        raise NoAnswer("no output requires grad, so there is no second derivative")
    calls = [Call("for all tensors", _twice(None))] * _CALLS_FOR_ALL
    if len(targets) > 1:
        arguments = [name for name in targets if name in context.prepared.arguments]
        parameters = [name for name in targets if name not in arguments]
        alone = (*spread(arguments, 2 * _MOST_ALONE), *spread(parameters, _MOST_ALONE))
        calls += [Call(f"for {name} alone", _twice([name])) for name in alone]
    yield Series([replace(call, has_plain_gradients=False) for call in calls])
