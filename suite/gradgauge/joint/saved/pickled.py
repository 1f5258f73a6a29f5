"""Formats 1 and 2, which pickled gradgauge's own classes, as the records of format 3.

No class of today's is unpickled. The names here are those in the files, and so never change.
"""

from functools import cache
from typing import Any, ClassVar

from gradgauge.joint.saved.attachments import Unpickler
from gradgauge.joint.saved.schema import RECORDS, Record

_OURS = ("gradgauge.joint", "gradgauge.engines", "gradgauge.objects.holders")
# Each kind of record, with the names of its class: in format 2, and in format 1 where that differs.
_CLASSES = {
    "model": "_Saved",
    "trace": "GuardedTrace Trace",
    "tensor guard": "TensorGuard Kind",
    "shape guard": "ShapeGuard Domain",
    "condition": "Condition",
    "prologue": "EagerPrologue Prelude",
    "defined size": "DefinedSize",
    "write": "Write",
    "view": "ViewOf",
    "hooked module": "HookedModule",
    "function": "GraphFunction",
    "backward key": "BackwardKey Request",
    "alias": "Alias",
    "stage": "Stage",
    "build": "Stored",
    "program": "Program",
    "input": "Spec",
    "op": "Instruction Step",
    "ref": "Ref",
    "scalar": "Scalar",
    "size": "Size",
    "line": "SourceLine Line",
    "effects": "CallEffects Script",
    "plain value": "Plain",
    "computed number": "Computed",
    "called": "Called",
    "known object": "Known",
    "graph output": "GraphOutput Output",
    "new tuple": "Tuple",
    "new object": "Fresh",
    "same object": "Again",
}
_KINDS = {name: kind for kind, names in _CLASSES.items() for name in names.split()}
_HELPERS = {"_partial": "partial", "_function": "closure", "Absent": "absent"}
_ENGINES = {
    "EagerEngine": "eager",
    "InductorEngine": "inductor",
    "OnnxRuntimeEngine": "onnxruntime",
    "TensorRTEngine": "tensorrt",
}
_FIELDS_OF_FORMAT_1 = {
    "trace": {
        "stage": "function",
        "script": "effects",
        "kinds": "guards",
        "domain": "shape_guard",
        "preludes": "prologues",
    },
    "effects": {"effects": "stores"},
    "known object": {"survey": "snapshot"},
}
# What a field stands for in a file from before it. One that is not listed is an empty sequence.
_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("gaps", "symbol", "line", "answers", "reaching", "numbers"), None),
    **dict.fromkeys(("submodule", "inner"), ""),
    "as_number": False,
    "number_guards": None,
    "holds_op_by_op": "False",
    "holds": "True",
    "at_first": "True",
    "argument_slots": (frozenset(),),
}


class _Instance:
    """Stands for an instance of one of those classes. A named tuple's fields are its `values`."""

    kind: ClassVar[str]
    values: tuple[Any, ...]
    state: dict[str, Any]

    def __new__(cls, *values: Any) -> "_Instance":
        instance = super().__new__(cls)
        instance.values, instance.state = values, {}
        return instance

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.state = state


@cache
def _stand_in(module: str, name: str) -> Any:
    if not module.startswith(_OURS) or name not in {*_KINDS, *_HELPERS, *_ENGINES}:
        return None
    if name in _HELPERS:
        return Record("helper", {"name": _HELPERS[name]})
    is_graph = module == "gradgauge.joint.stage" and name == "Stage"  # format 2 gave that name to another
    kind = "function" if is_graph else _KINDS.get(name) or _ENGINES[name]
    return type(name, (_Instance,), {"kind": kind})


class _ModelUnpickler(Unpickler):
    def persistent_load(self, saved: Any) -> Any:
        if not isinstance(saved, tuple):
            return super().persistent_load(saved)
        program, visible, _ = saved  # its builds were made by other code
        return Record("executable", {"program": program, "visible": visible, "builds": []})


def engine(content: bytes) -> tuple[Any, dict[str, Any]]:
    """A name and the engine's attributes, or an engine of the user's own."""
    found, _ = Unpickler(
        content, lambda module, name: None if name not in _ENGINES else _stand_in(module, name)
    ).load()
    return (found.kind, found.state) if isinstance(found, _Instance) else (found, {})


def model(content: bytes) -> Record:
    return _migrated(_ModelUnpickler(content, _stand_in).load())


def _migrated(value: Any) -> Any:
    if type(value) is dict:
        return {_migrated(key): _migrated(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_migrated, value))
    if type(value) is Record:
        return Record(value.kind, _migrated(value.fields))
    return _record(value) if isinstance(value, _Instance) else value


def _record(instance: _Instance) -> Record:
    kind, names = instance.kind, RECORDS[instance.kind][1].split()
    renamed = _FIELDS_OF_FORMAT_1.get(kind, {})
    found = {renamed.get(name, name): field for name, field in instance.state.items()}
    found.update(zip(names, instance.values, strict=False))
    if kind == "model":
        found["calls"] = [_call(modes, tokens, trace) for (modes, tokens), trace in found["traces"]]
        found.setdefault("numbers", ())
    fields = {name: _migrated(found.get(name, _ABSENT.get(name, ()))) for name in names}
    if kind == "trace":
        fields["reaching"] = fields["differentiated"] if fields["reaching"] is None else fields["reaching"]
        fields["numbers"], fields["number_guards"] = fields["numbers"] or {}, fields["number_guards"] or {}
    return Record(kind, fields)


def _call(modes: tuple[Any, ...], arguments: Any, trace: _Instance) -> Record:
    named = Record("modes", dict(zip(RECORDS["modes"][1].split(), modes, strict=True)))
    return Record("call", {"modes": named, "arguments": arguments, "trace": trace})
