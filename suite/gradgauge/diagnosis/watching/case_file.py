"""A faulty call as a case file: the script's definitions as source, beside a file of the objects.

The script itself cannot be imported, since that would train again.
"""

import math
import operator
import os
import pkgutil
import re
import sys
import textwrap
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.walk import is_opaque
from gradgauge.case import Inputs
from gradgauge.case.loading import load_case
from gradgauge.case.prepared import PreparedCase, prepare
from gradgauge.diagnosis.watching.reads import Pruner, Reads, blank_the_rest
from gradgauge.diagnosis.watching.recording import Recording
from gradgauge.diagnosis.watching.replay import run_aside
from gradgauge.diagnosis.watching.script_source import Script, is_literal, names_in
from gradgauge.oracle.allowance import elements
from gradgauge.oracle.reference import Reference
from gradgauge.runner.isolation import Isolation, close_servers
from gradgauge.runner.pickling import Parcel, Pickler, ScopeOf
from gradgauge.runner.specs import DEFAULT_TIMEOUT
from gradgauge.runner.worker import Returned
from gradgauge.steps.call import Call
from gradgauge.steps.derivatives import FORWARD_AND_BACKWARD
from gradgauge.steps.observation import Observation, ValueKind

_HOME = "watched_script"  # the module in which the saved objects find the script's names
_CLOSE = 1e-2  # another process may have other threads, and round otherwise
_CASE = """
def case():
    import importlib
    import types

    import torch
{declared}
    _home = sys.modules.setdefault({home!r}, types.ModuleType({home!r}))
    vars(_home).update({names})
    _file = __file__.removesuffix(".py") + ".pt"
    (_given, _globals), _variables, _, _settings, _dtype = torch.load(_file, weights_only=False)
    torch.set_default_dtype(_dtype)
    for _module, _some in _settings.items():  # another release of torch may lack one
        _config = importlib.import_module(_module)
        _variables += [(_module, *each) for each in _some.items() if hasattr(_config, each[0])]
    for _module, _name, _value in _variables:
        setattr(importlib.import_module(_module), _name, _value)
{assigned}    return Case(**_given)


# The calls that compiled, and then the faulty one.
WATCHED_CALLS = [
{calls}]
"""


@dataclass(frozen=True)
class Moment:
    """A call, with the Python numbers that the function held at that time."""

    call: Call
    inputs: Inputs
    numbers: dict[str, Any]


def _pickler(script: Script, roots: set[str], pruner: Pruner) -> type[Pickler]:
    """One that refers to the script's definitions by name, and adds those names to `roots`."""
    # By its code, a function is known even where it has been given globals of its own.
    defined = {name: script.scope[name] for name in script.defined & script.scope.keys()}
    names = {id(thing): name for name, thing in defined.items()}
    codes = {
        x.__code__: name
        for name, x in defined.items()
        if isinstance(x, types.FunctionType) and not x.__closure__
    }

    class ByName(Pickler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.globals_ref[id(script.scope)] = ScopeOf(types.ModuleType(_HOME))

        def reducer_override(self, thing: Any) -> Any:
            path = names.get(id(thing))
            if isinstance(thing, types.FunctionType) and thing.__globals__.get("__name__") == "__main__":
                path = path or codes.get(thing.__code__)
                self.globals_ref.setdefault(id(thing.__globals__), self.globals_ref[id(script.scope)])
            if isinstance(thing, types.FunctionType | type) and thing.__module__ == "__main__" and not path:
                head, _, rest = thing.__qualname__.partition(".")
                if head in script.defined and "<" not in rest:  # a method, or what a decorator wraps
                    found = operator.attrgetter(thing.__qualname__)(script.module)
                    path = thing.__qualname__ if found is thing else None
            if path:
                roots.add(path.partition(".")[0])
                return pkgutil.resolve_name, (f"{_HOME}:{path}",)
            if compat.is_compile_wrapper(thing):
                return operator.getitem, ([compat.context_and_function(thing)[1]], 0)
            if isinstance(
                thing, RemovableHandle
            ):  # a copy's refers to dicts that are gone, and cannot be loaded
                return RemovableHandle, (OrderedDict(),)
            if type(thing).__name__ == "ConvertOutputsToFp32":  # Accelerate's, which refuses to be pickled
                return object.__new__, (type(thing),), vars(thing)
            parts = super().reducer_override(thing)
            if (
                parts is NotImplemented
                and _holds_attributes(thing)
                and type(thing) not in self.dispatch_table
            ):
                parts = thing.__reduce_ex__(self.proto)
            return pruner.reduced(thing, parts) if isinstance(parts, tuple) else parts

    return ByName


def _holds_attributes(thing: Any) -> bool:
    is_whole = isinstance(thing, torch.Tensor | type | types.FunctionType | types.BuiltinFunctionType)
    return not is_whole and (not is_opaque(thing.__class__) or isinstance(thing, type(os.environ)))


def write_case(
    path: Path, recording: Recording, call: Call, earlier: Sequence[Moment], fault: str
) -> str | None:
    """Only what the call reads is written. Returns a sentence if the file could not be tried.

    `earlier` are the calls that compiled. A stale value shows only after them.
    """
    reads, trial = Reads(), replace(call, steps=FORWARD_AND_BACKWARD)
    wanted = _sizes(run_aside(recording, trial, reads.tracing()))

    def write(more: Sequence[str]) -> Reads:
        own = replace(reads, read={*reads.read, *more}, dropped=set())
        _write(path, recording.prepared, call, earlier, fault, own)
        return own

    def works(more: Sequence[str]) -> bool:
        write(more)
        return gives_the_same()

    def gives_the_same() -> bool:
        reply = Isolation(DEFAULT_TIMEOUT).run("a case file", partial(_try, path, trial))
        got = reply.value if isinstance(reply, Returned) else {}
        return got.keys() == wanted.keys() and all(
            math.isclose(got[x], wanted[x], rel_tol=_CLOSE) for x in got
        )

    try:
        dropped = sorted(write(()).dropped)
        if gives_the_same():
            return None
        # A name that is computed, as by `getattr`, shows on no line.
        is_mended = bool(dropped) and works(dropped)
        write(_fewest(works, [], dropped) if is_mended else ())
        return None if is_mended else "The case file gives other results in a new process than in this one."
    except BaseException:
        for suffix in (".py", ".pt"):
            path.with_suffix(suffix).unlink(missing_ok=True)
        raise
    finally:
        close_servers()


def _fewest(works: Callable[[Sequence[str]], bool], kept: list[str], names: list[str]) -> list[str]:
    """Those of `names` without which it does not work. It works with all, and not with `kept` alone."""
    if len(names) == 1:
        return names
    first, second = names[: len(names) // 2], names[len(names) // 2 :]
    second = [] if works(kept + first) else _fewest(works, kept + first, second)
    return second + ([] if second and works(kept + second) else _fewest(works, kept + second, first))


def _sizes(seen: Observation) -> dict[str, float]:
    outputs = seen.of_kind(ValueKind.OUTPUT).items()
    sizes = {
        x.label: float(elements(y).double().nan_to_num(0, 0, 0).abs().sum())
        for x, y in outputs
        if torch.is_tensor(y)
    }
    return {**sizes, "returned": seen.returned, "raised": seen.error is not None}


def _try(path: Path, call: Call) -> dict[str, float]:
    return _sizes(Reference(prepare(load_case(path))).interpreter().run(call))


def _write(
    path: Path, prepared: PreparedCase, call: Call, earlier: Sequence[Moment], fault: str, reads: Reads
) -> None:
    script, copy, roots = Script(reads), prepared.original, set[str]()
    with copy.installed():
        found = copy.reach()
        now = Moment(call, prepared.inputs, {name: edge.value for name, edge in found.numbers.items()})
        own = partial(prepared.arguments_for, copy, derive=lambda tensor: tensor)
        *others, last = (own(moment.inputs) for moment in (*earlier, now))
        blank_the_rest([*pytree.tensors((others, last)), *found.tensors.values()])
        is_scripts = (
            edge for edge in found.variables if edge.scope and edge.scope.get("__name__") == "__main__"
        )
        scope = {**script.scope, **{edge.name: edge.value for edge in is_scripts}}
        saved: set[str] | None = None
        while saved != (data := {name for name in script.needs(roots)[1] if not is_literal(scope[name])}):
            saved, pruner = data, Pruner(reads)
            *examples, (args, kwargs) = (
                (pruner.data(each.args), {key: pruner.data(value) for key, value in each.kwargs.items()})
                for each in (*others, last)
            )
            given = {"fn": copy.fn, "args": args, "kwargs": kwargs, "more_inputs": examples}
            things = [given, pruner.variables({name: scope[name] for name in data})]
            variables = [
                replace(x, value=pruner.data(x.value))
                for x in found.variables
                if reads.keeps(x.name, x.value)
            ]
            pickler = _pickler(script, roots, pruner)
            Parcel.pack(things, variables, path.with_suffix(".pt"), pickler, with_sources=False)
        statements, named = script.needs(roots)
        in_headers = set().union(*(names_in(node, "LOAD_NAME") for node in statements))
        literals = [
            f"{name} = {scope[name] if name in in_headers or reads.keeps(name, scope[name]) else None!r}"
            for name in sorted(named - data)
        ]
    moments = [*earlier, now]
    varying = [
        name
        for name, value in now.numbers.items()
        if any(m.numbers.get(name, value) != value for m in earlier)
        and reads.dropped.isdisjoint(re.findall(r"\w+", name))
    ]
    calls = (
        {
            "label": moment.call.label,
            "example": index if moment is not now else None,
            "numbers": {
                name: moment.numbers[name] for name in varying if is_literal(moment.numbers.get(name, ...))
            },
            "autocast": moment.call.autocast,
            "mode": moment.call.mode,
        }
        for index, moment in enumerate(moments)
    )
    folders = dict.fromkeys(str(Path(folder).absolute()) for folder in sys.path[:1])
    futures = [node for node in statements if getattr(node, "module", "") == "__future__"]
    about = "".join(letter if letter.isprintable() else " " for letter in fault)
    lines = [
        *textwrap.wrap(about, 110, initial_indent="# ", subsequent_indent="# "),
        *map(script.source, futures),
        "import sys\n\nfrom gradgauge import Case\n",
        *(f"sys.path.append({folder!r})" for folder in folders),
        *literals,
        *(script.source(node) for node in statements if node not in futures),
        "",
        _CASE.format(
            home=_HOME,
            declared=f"\n    global {', '.join(sorted(data))}" * bool(data),
            names="{" + ", ".join(f"{name!r}: {name}" for name in sorted(roots)) + "}",
            assigned="".join(f"    {name} = _globals[{name!r}]\n" for name in sorted(data)),
            calls="".join(f"    {each!r},\n" for each in calls),
        ),
    ]
    text = re.sub(r"\n{4,}(?=def |class |@)", "\n\n\n", "\n".join(lines))
    path.write_text(text + script.origins(statements, text), encoding="utf-8")
