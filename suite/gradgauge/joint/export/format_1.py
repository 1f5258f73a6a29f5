"""Reading format 1, whose pickles name modules, classes and fields that have since been renamed."""

from functools import cache
from importlib import import_module
from typing import Any

_MODULES = {
    "gradgauge.joint.program": "gradgauge.joint.ir.program",
    "gradgauge.joint.sizes": "gradgauge.joint.ir.sizes",
    "gradgauge.joint.lines": "gradgauge.joint.ir.lines",
    "gradgauge.joint.prelude": "gradgauge.joint.ir.prologue",
    "gradgauge.joint.executable": "gradgauge.joint.autograd.executable",
    "gradgauge.joint.stage": "gradgauge.joint.autograd.function",
    "gradgauge.joint.trace": "gradgauge.joint.frontend.trace",
    "gradgauge.joint.playing": "gradgauge.joint.frontend.substitute",
    "gradgauge.joint.templates": "gradgauge.joint.frontend.output_spec",
    "gradgauge.joint.saving": "gradgauge.joint.export.saving",
    "gradgauge.joint.holders": "gradgauge.objects.holders",
}
_CLASSES = {
    "Step": "Instruction",
    "Domain": "ShapeGuard",
    "Line": "SourceLine",
    "Prelude": "EagerPrologue",
    "Stage": "GraphFunction",
    "Request": "BackwardKey",
    "Kind": "TensorGuard",
    "Trace": "GuardedTrace",
    "Script": "CallEffects",
    "Output": "GraphOutput",
}
_FIELDS = {
    "Trace": {
        "stage": "function",
        "script": "effects",
        "kinds": "guards",
        "domain": "shape_guard",
        "preludes": "prologues",
    },
    "Script": {"effects": "stores"},
    "Known": {"survey": "snapshot"},
}


@cache
def renamed_class(module: str, name: str) -> type | None:
    """What to unpickle in place of a class of format 1; None if it has not moved."""
    if module not in _MODULES:
        return None
    current = getattr(import_module(_MODULES[module]), _CLASSES.get(name, name))
    if name not in _FIELDS:
        return current

    def restore(self: Any, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", current)
        vars(self).update({_FIELDS[name].get(field, field): value for field, value in state.items()})

    return type(name, (current,), {"__setstate__": restore})
