"""Forward, backward and tensor hooks, added and removed after warm-up."""

from collections.abc import Iterator

from gradgauge.probes.context import GIVEN, ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import Hook, Unhook
from gradgauge.steps.derivatives import Backward, Forward

_MODULE_HOOKS = ("forward", "forward pre", "backward", "activation")
_MOST_TRIED = 6


def series(context: ProbeContext) -> Iterator[Series]:
    def hooked(kind: str, name: str) -> Call:
        first = (Forward(), Hook(kind, name)) if kind == "result" else (Hook(kind, name), Forward())
        return Call(f"with a new {kind} hook", (*first, Backward(), Unhook()), about=name)

    layers = [name for name, module in context.model.modules.items() if not list(module.children())]
    on_modules = []
    for kind in _MODULE_HOOKS:
        tried = (hooked(kind, name) for name in evenly_spaced(layers, _MOST_TRIED))
        on_modules += [call] if (call := next(filter(context.matters, tried), None)) else []
    on_tensors = [
        *(hooked("leaf", name) for name in evenly_spaced(context.prepared.targets, 2)),
        *(hooked("result", name) for name in evenly_spaced(context.outputs, _MOST_TRIED)),
    ]
    calls = [each for call in (*on_tensors, *on_modules) for each in (call, GIVEN)]
    yield Series([*context.warmed_up, *calls])
    for call in on_modules:
        yield Series([*[call] * context.warmup, GIVEN], f"after a warm-up {call.label}")
