"""The user's modules, merged into one listing that imports none of them."""

import ast
import importlib.util
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from gradgauge.case import Case
from gradgauge.diagnosis.repro.source.listing import Edit, Listing, binds
from gradgauge.errors import is_user_file

_OWN_HELPERS = ("gradgauge.errors", "gradgauge.base.util.machine")  # which built-in scenarios use
_CASE = """
class Case:
    def __init__(self, fn, args=(), kwargs=None, wrt=None, more_inputs=(),
                 batch_dims=None, loss=None, reference=None):
        self.fn, self.kwargs, self.loss, self.reference = fn, kwargs or {}, loss, reference
        self.args = tuple(args) if type(args) in (tuple, list) else (args,)
"""


def _is_bundled(thing: Any) -> bool:
    if not isinstance(thing, ModuleType):
        return False
    file = vars(thing).get("__file__")
    if file is None:  # a folder with no __init__.py
        return any(map(is_user_file, vars(thing).get("__path__", ())))
    return file.endswith(".py") and (is_user_file(file) or thing.__name__ in _OWN_HELPERS)


class Bundle:
    """Names that two modules share, or that are `reserved`, get an underscore."""

    def __init__(self, reserved: frozenset[str]) -> None:
        self._taken = {*reserved, "Case"}
        self._names: dict[str, dict[str, str]] = {}
        self.listing = Listing.of(_CASE)

    def name_of(self, module_name: str, attribute: str) -> str | None:
        """The expression for a module's global; None if the module is a library."""
        module = sys.modules.get(module_name)
        if attribute == "Case" and getattr(module, attribute, None) is Case:
            return "Case"
        if module_name not in self._names:
            if module is None or not _is_bundled(module):
                return None
            self.add(module)
        return self._names[module_name].get(attribute, attribute)

    def expression(self, thing: Any) -> str:
        """The expression for a class or function; a library's is imported."""
        head, dot, rest = thing.__qualname__.partition(".")
        if name := self.name_of(thing.__module__, head):
            return name + dot + rest
        is_exported = getattr(sys.modules[thing.__module__], thing.__name__, None) is thing
        self.listing += Listing.of(f"import {thing.__module__}")
        return f"{thing.__module__}.{thing.__name__ if is_exported else thing.__qualname__}"

    def add(self, module: ModuleType) -> None:
        file = vars(module).get("__file__")
        listing = Listing.of("".join(linecache.getlines(file)), Path(file).name) if file else Listing()
        tree = listing.tree
        names = self._names[module.__name__] = {"__file__": repr(file)}
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        imported = {name for node in tree.body if node in imports for name in binds(node)}
        for name in sorted(binds(tree) - imported):
            names[name] = name
            while names[name] in self._taken:
                names[name] += "_"
            self._taken.add(names[name])
        self._taken |= imported
        modules: dict[str, ModuleType] = {}
        edits = [Edit.of(node, text) for node in imports if (text := self._import(node, module, modules))]
        edits += _Renamer(self, listing, names, modules).edits(tree, frozenset())
        renamed = listing.edited(edits).without_passes()
        self.listing += renamed

    def _import(
        self, node: ast.Import | ast.ImportFrom, home: ModuleType, modules: dict[str, ModuleType]
    ) -> str | None:
        """Take in the user's modules that a statement imports. Returns what is left, if that differs."""
        names, left = self._names[home.__name__], []
        for alias in node.names:
            if isinstance(node, ast.Import):
                local = alias.asname or alias.name.partition(".")[0]
                target = sys.modules.get(alias.name if alias.asname else local)
                if target is not None and (_is_bundled(target) or target.__name__ == "gradgauge"):
                    modules[local] = target
                if _is_bundled(target):
                    self.name_of(alias.name, "")
                    continue
            else:
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), home.__package__)
                members = vars(sys.modules[source]) if source in sys.modules else {}
                if _is_bundled(member := members.get(alias.name)):
                    modules[alias.asname or alias.name] = member  # type: ignore[assignment]
                    self.name_of(member.__name__, "")  # type: ignore[union-attr]
                    continue
                if found := self.name_of(source, alias.name):
                    if alias.name == "*":
                        names.update({**self._names[source], **names})
                    else:
                        names[alias.asname or alias.name] = found
                    continue
            left.append(alias)
        if isinstance(node, ast.Import) and left[1:]:  # one to a line, so that each can go alone
            return f"\n{' ' * node.col_offset}".join(f"import {ast.unparse(alias)}" for alias in left)
        if left == node.names:
            return None
        node.names = left
        return ast.unparse(node) if left else "pass"


class _Renamer:
    def __init__(
        self, bundle: Bundle, listing: Listing, names: dict[str, str], modules: dict[str, ModuleType]
    ) -> None:
        self._bundle, self._listing, self._names, self._modules = bundle, listing, names, modules

    def edits(self, node: ast.AST, hidden: frozenset[str], *, is_global: bool = True) -> Iterator[Edit]:
        """`hidden` are the local names."""
        if isinstance(node, ast.Attribute) and (owner := self._module(node.value)):
            if name := self._bundle.name_of(owner.__name__, node.attr):
                yield Edit.of(node, name)
                return
        elif isinstance(node, ast.Name) and node.id not in hidden:
            if self._names.get(node.id, node.id) != node.id:
                yield Edit.of(node, self._names[node.id])
        elif isinstance(node, ast.Global):
            yield Edit.of(node, f"global {', '.join(self._names.get(name, name) for name in node.names)}")
        elif isinstance(node, ast.FunctionDef | ast.ClassDef) and is_global and node.name in self._names:
            line = node.lineno - 1
            if match := re.search(rb"(?:def|class)\s+([^\s(:\[]+)", self._listing.lines[line].encode()):
                yield Edit((line, match.start(1)), (line, match.end(1)), self._names[node.name])
        for child in ast.iter_child_nodes(node):
            opens_scope = isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda)
            is_inside = isinstance(node, ast.FunctionDef | ast.Lambda) and not isinstance(
                child, ast.arguments
            )
            inner = hidden | _locals(node) if is_inside else hidden
            yield from self.edits(child, inner, is_global=is_global and not opens_scope)

    def _module(self, node: ast.expr) -> ModuleType | None:
        if isinstance(node, ast.Attribute):
            member = getattr(self._module(node.value), node.attr, None)
            return member if isinstance(member, ModuleType) else None
        return self._modules.get(node.id) if isinstance(node, ast.Name) else None


def _locals(function: Any) -> set[str]:
    body = function.body if isinstance(function.body, list) else []
    own = {name for node in body if not isinstance(node, ast.Import | ast.ImportFrom) for name in binds(node)}
    shared = {name for node in ast.walk(function) if isinstance(node, ast.Global) for name in node.names}
    return own - shared | {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
