"""The schema of a saved model, in format 3.

A model is a tree of JSON values. An array is a list, and an object is a record, whose key `"is"` gives its
kind. The kinds and their fields are those in this file, and none may be renamed or change its meaning: they
are what files in the world hold. When a class here moves or changes, only its line in this file follows it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import sympy
import torch

from gradgauge.base.objects.holders import Absent
from gradgauge.engines.symbols import Size
from gradgauge.errors import UsageError
from gradgauge.joint import guards, trace
from gradgauge.joint.autograd import function
from gradgauge.joint.autograd.executable import BuildCache, Executable, Stored
from gradgauge.joint.epilogue import actions, templates
from gradgauge.joint.guards import inputs
from gradgauge.joint.ir import lines, program, prologue, sizes
from gradgauge.joint.saved import loaded, upgrades
from gradgauge.joint.saved.attachments import Attachments

# For each kind of record: what is built from it, and its fields.
RECORDS: dict[str, tuple[Any, str]] = {
    "model": (loaded.SavedModel, "tensors names places holders calls numbers argument_slots named"),
    "call": (loaded.SavedCall, "modes arguments trace"),
    "modes": (
        loaded.SavedModes,
        "has_gradients transforms autocast default_dtype default_device deterministic",
    ),
    # When a call applies, and what surrounds its graph.
    "guarded graph": (trace.Trace, "guards prologue graph epilogue"),
    "guards": (
        guards.Guards,
        "tensors names inputs shapes holds_op_by_op numbers number_guards conditions writes_arrays",
    ),
    "tensor guard": (guards.TensorGuard, "dtype device requires_grad is_leaf order shape gaps"),
    "no overlap": (inputs.NoOverlap, "written"),
    "not a view": (inputs.NotAView, "place"),
    "whole memory": (inputs.WholeMemory, "place"),
    "plain strides": (inputs.PlainStrides, ""),
    "outside inference mode": (inputs.OutsideInferenceMode, ""),
    "independent": (inputs.Independent, "targets reaching"),
    "shape guard": (sizes.ShapeGuard, "holds at_first"),
    "condition": (guards.Condition, "output expected line of_rewrite"),
    "before the graph": (trace.Prologue, "thawed preserved steps"),
    "prologue": (prologue.EagerPrologue, "program feed shapes symbol line"),
    "defined size": (prologue.DefinedSize, "symbol source line"),
    # The actions of an epilogue.
    "write": (actions.Write, "input output tracked"),
    "untracked writes": (actions.UntrackedWrites, "writes"),
    "join": (actions.Join, "stage"),
    "view": (actions.ViewOf, "place of_output base ops differentiable"),
    "hook module": (actions.HookModule, "call module tensors are_outputs"),
    "freeze": (actions.Freeze, "input"),
    "return": (actions.Return, "result"),
    "store": (actions.Store, "contents"),
    "effect": (actions.Effect, "call"),
    "hook": (actions.Hook, "pair"),
    "guard backward": (actions.GuardBackward, "reads results"),
    # Files may also hold a trace with its parts side by side.
    "trace": (
        upgrades.flat_trace,
        """function effects guards shape_guard writes conditions thawed frozen preserved addressed
        differentiated prologues names reaching edits numbers number_guards holds_op_by_op
        hooked_then_written backward_reads saved_results""",
    ),
    "hooked module": (lambda call, side: 2 * call + side - 1, "call side"),
    # A graph as a node of autograd.
    "function": (
        function.GraphFunction,
        """executable feed constants differentiable saved wrt groups answers aliases transformed holds
        backwards stages kept leaves results hooked nonlinear passed""",
    ),
    "backward key": (function.BackwardKey, "cotangents groups create_graph cuts"),
    "alias": (function.Alias, "place of_output base geometry"),
    "stage": (function.Stage, "outputs ancestors"),
    "build": (Stored, "holds symbolic dumped"),
    # The graph.
    "program": (program.Program, "inputs steps outputs orders asserts"),
    "assert": (program.Assert, "output line"),
    "input": (program.Spec, "shape order dtype device"),
    "op": (program.Instruction, "op args kwargs results draws line shapes"),
    "ref": (program.Ref, "number"),
    "scalar": (program.Scalar, "source dtype"),
    "size": (Size, "expr"),
    "line": (lines.SourceLine, "file number function submodule inner"),
    # The Python result, with gaps for its tensors.
    "effects": (templates.CallEffects, "result stores calls hooks module_calls"),
    "plain value": (templates.Plain, "value"),
    "computed number": (templates.Computed, "source"),
    "called": (templates.Called, "function arguments"),
    "known object": (templates.Known, "snapshot place"),
    "graph output": (templates.GraphOutput, "place as_number"),
    "new tuple": (templates.Tuple, "kind parts"),
    "new object": (templates.Fresh, "number kind base base_arguments contents"),
    "same object": (templates.Again, "number"),
    # Python's own.
    "complex": (complex, "real imag"),
}
# The kinds whose one field, `items`, is a list.
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "frozenset": frozenset, "shape": torch.Size}
# The kind `helper` has one of these as its `name`.
_HELPERS = {"partial": templates.new_partial, "closure": templates.new_closure, "absent": Absent}

_KINDS = {made: kind for kind, (made, _) in RECORDS.items()}
_KINDS |= {made: kind for kind, made in _CONTAINERS.items()}


@dataclass(eq=False)
class Record:
    kind: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, json_object: dict[str, Any]) -> "Record":
        return cls(json_object.pop("is"), json_object)


def written(value: Any, attachments: Attachments) -> Any:
    """As `json.dumps` takes it."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) is list:
        return [written(item, attachments) for item in value]
    kind, fields = _described(value, attachments)
    return {"is": kind, **{name: written(field, attachments) for name, field in fields.items()}}


def _described(value: Any, attachments: Attachments) -> tuple[str, dict[str, Any]]:
    made = type(value)
    if made is lines.SourceLine:  # no folder of this machine's goes into the file
        value = replace(value, file=Path(value.file).name)
    if (kind := _KINDS.get(made)) in RECORDS:
        return kind, {name: getattr(value, name) for name in RECORDS[kind][1].split()}
    if kind:
        return kind, {"items": list(value)}
    if made is dict:
        return "dict", {"keys": list(value), "values": list(value.values())}
    if made is float:
        return "float", {"text": repr(value)}
    if made is torch.device:
        return "device", {"text": str(value)}
    if made in (torch.dtype, torch.layout, torch.memory_format):
        return "global", {"module": "torch", "name": str(value).removeprefix("torch.")}
    if made is Executable:
        return "executable", {"program": value.program, "visible": value.visible, "builds": value.stored()}
    if isinstance(value, sympy.Basic):
        return _formula(value)
    if name := next((name for name, helper in _HELPERS.items() if helper is value), None):
        return "helper", {"name": name}
    return attachments.described(value)


def _formula(expr: sympy.Basic) -> tuple[str, dict[str, Any]]:
    if expr.is_Symbol:
        return "symbol", {"name": expr.name, "integer": expr.is_integer, "positive": expr.is_positive}
    if expr.is_Rational:
        return "rational", {"numerator": int(expr.p), "denominator": int(expr.q)}
    if expr.is_Float:
        return "real", {"value": float(expr)}
    library = type(expr).__module__.partition(".")[0]
    return "formula", {"library": library, "name": type(expr).__name__, "operands": list(expr.args)}


class Reader:
    """Builds today's objects from records, whichever format those came from.

    Without `keeps_builds`, the builds in the file are of no use here, and each graph is built again.
    """

    def __init__(
        self, attachments: Attachments, build_cache: BuildCache | None = None, keeps_builds: bool = False
    ) -> None:
        self._build_cache, self._keeps_builds = build_cache, keeps_builds
        self._makers: dict[str, Callable[..., Any]] = {
            **{kind: made for kind, (made, _) in RECORDS.items()},
            **{kind: lambda items, made=made: made(items) for kind, made in _CONTAINERS.items()},
            **attachments.makers(),
            "op": lambda **fields: upgrades.current_op(program.Instruction(**fields)),
            "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
            "float": lambda text: float(text),
            "device": lambda text: torch.device(text),
            "executable": self._executable,
            "symbol": lambda name, integer, positive: sympy.Symbol(name, integer=integer, positive=positive),
            "rational": lambda numerator, denominator: sympy.Rational(numerator, denominator),
            "real": lambda value: sympy.Float(value),
            "formula": lambda library, name, operands: upgrades.size_function(library, name)(*operands),
            "helper": lambda name: _HELPERS[name],
        }

    def __call__(self, value: Any) -> Any:
        if type(value) is Record:
            if value.kind not in self._makers:
                raise UsageError(
                    f"it holds a {value.kind!r}, which this gradgauge does not know. Upgrade gradgauge."
                )
            return self._makers[value.kind](**self(value.fields))
        if type(value) is dict:
            return {self(key): self(item) for key, item in value.items()}
        return type(value)(map(self, value)) if type(value) in (list, tuple) else value

    def _executable(self, program: Any, visible: int, builds: list[Stored]) -> Executable:
        assert self._build_cache is not None
        executable = self._build_cache.executable(program, visible)
        executable.brought = builds if self._keeps_builds else []
        return executable
