"""A faulty call as a case file: the script's definitions as source, beside a file of the objects.

The script itself cannot be imported, since that would train again.
"""

import ast
import builtins
import linecache
import math
import operator
import pkgutil
import re
import sys
import textwrap
import types
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.hooks import RemovableHandle

from gradgauge import compat
from gradgauge.case import Inputs
from gradgauge.case.prepared import PreparedCase
from gradgauge.objects.introspection import mentioned_names
from gradgauge.repro.source.listing import binds
from gradgauge.runner.pickling import Parcel, Pickler, ScopeOf
from gradgauge.steps.call import Call

_HOME = "watched_script"  # the module in which the saved objects find the script's names
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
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
    _variables += [(home, *setting) for home, some in _settings.items() for setting in some.items()]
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


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value))


def _reads(node: ast.stmt, instruction: str) -> set[str]:
    return set(mentioned_names(compile(ast.Module([node], []), "", "exec"), instruction))


class _Script:
    """The top level of the main script. A notebook has none, so all its code is saved by value."""

    def __init__(self) -> None:
        self.module = sys.modules["__main__"]
        self.scope = vars(self.module)
        self.lines = linecache.getlines(self.scope.get("__file__") or "")
        body = ast.parse("".join(self.lines)).body
        named = {name for node in body if isinstance(node, _DEFINITIONS + _IMPORTS) for name in binds(node)}
        rebound = {
            name for node in body if not isinstance(node, _DEFINITIONS + _IMPORTS) for name in binds(node)
        }
        known = (
            named | {name for name, value in self.scope.items() if _is_literal(value)} | set(vars(builtins))
        )
        self._statements = [
            node
            for node in body
            if (isinstance(node, _IMPORTS) and not getattr(node, "level", 0))
            or (isinstance(node, _DEFINITIONS) and node.name not in rebound and self._can_run(node, known))
            or (isinstance(node, ast.Expr) and self._registers(node) and self._can_run(node, known))
        ]
        self.defined = {node.name for node in self._statements if isinstance(node, _DEFINITIONS)}

    def _can_run(self, node: ast.stmt, known: set[str]) -> bool:
        return _reads(node, "LOAD_NAME") & self.scope.keys() <= known

    @staticmethod
    def _registers(node: ast.stmt) -> bool:
        """As the parts of a custom op do."""
        parts = [node] if isinstance(node, ast.Expr) else getattr(node, "decorator_list", [])
        return any(
            re.search(r"register_(autograd|fake|kernel)|torch\.library", ast.unparse(x)) for x in parts
        )

    def needs(self, roots: set[str]) -> tuple[list[ast.stmt], set[str]]:
        """The statements behind these names, and the other globals that those read."""
        kept = {x for x in self._statements if self._registers(x) or getattr(x, "module", "") == "__future__"}
        while True:
            wanted = roots.union(*(_reads(x, "GLOBAL") | _reads(x, "LOAD_NAME") for x in kept))
            if not (more := {x for x in self._statements if binds(x) & wanted} - kept):
                break
            kept |= more
        others = wanted.difference(*map(binds, kept)) & self.scope.keys()
        return [x for x in self._statements if x in kept], {
            name for name in others if not name.startswith("__")
        }

    def source(self, node: ast.stmt) -> str:
        if not isinstance(node, _DEFINITIONS):
            return ast.unparse(node)
        start = min(part.lineno for part in (node, *node.decorator_list))
        return "\n\n" + "".join(self.lines[start - 1 : node.end_lineno]).rstrip() + "\n\n"


def _pickler(script: _Script, roots: set[str]) -> type[Pickler]:
    """One that refers to the script's definitions by name, and adds those names to `roots`."""
    names = {id(script.scope[name]): name for name in script.defined & script.scope.keys()}

    class ByName(Pickler):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.globals_ref[id(script.scope)] = ScopeOf(types.ModuleType(_HOME))

        def reducer_override(self, thing: Any) -> Any:
            path = names.get(id(thing))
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
            return super().reducer_override(thing)

    return ByName


def write_case(path: Path, prepared: PreparedCase, call: Call, earlier: Sequence[Moment], fault: str) -> None:
    """`earlier` are the calls that compiled. A stale value shows only after them."""
    script, copy, roots = _Script(), prepared.original, set[str]()
    with copy.installed():
        found = copy.reach()
        now = Moment(call, prepared.inputs, {name: edge.value for name, edge in found.numbers.items()})
        own = partial(prepared.arguments_for, copy, derive=lambda tensor: tensor)
        *others, last = (own(moment.inputs) for moment in (*earlier, now))
        examples = [(each.args, dict(each.kwargs)) for each in others]
        given = {"fn": copy.fn, "args": last.args, "kwargs": last.kwargs, "more_inputs": examples}
        saved: set[str] | None = None
        while saved != (data := {n for n in script.needs(roots)[1] if not _is_literal(script.scope[n])}):
            saved, values = data, {name: script.scope[name] for name in data}
            Parcel.pack([given, values], found.variables, path.with_suffix(".pt"), _pickler(script, roots))
        statements, read = script.needs(roots)
        literals = [f"{name} = {script.scope[name]!r}" for name in sorted(read - data)]
    moments = [*earlier, now]
    varying = [
        name
        for name, value in now.numbers.items()
        if any(m.numbers.get(name, value) != value for m in earlier)
    ]
    calls = (
        {
            "label": moment.call.label,
            "example": index if moment is not now else None,
            "numbers": {
                name: moment.numbers[name] for name in varying if _is_literal(moment.numbers.get(name, ...))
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
    path.write_text(re.sub(r"\n{4,}(?=def |class |@)", "\n\n\n", "\n".join(lines)), encoding="utf-8")
