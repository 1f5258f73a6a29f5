"""The watched script's own definitions, as source for a case file."""

import ast
import builtins
import json
import linecache
import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradgauge.base.objects.introspection import mentioned_names
from gradgauge.diagnosis.explain.script_lines import ORIGINS
from gradgauge.diagnosis.repro.source.listing import binds
from gradgauge.diagnosis.watching.reads import Reads

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
# What the probes and `copy.deepcopy` call, though the faulty call did not.
_CALLED_FROM_OUTSIDE = re.compile(
    r"train|eval|_apply|setup_context|backward|jvp|vmap|__(?!(post_)?init__)\w+__"
)


def is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_literal, value))
    return type(value) in (int, bool, str, type(None)) or (type(value) is float and math.isfinite(value))


def names_in(node: ast.stmt, instruction: str) -> set[str]:
    return set(mentioned_names(compile(ast.Module([node], []), "", "exec"), instruction))


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


class Script:
    """The top level of the main script. A notebook has none, so all its code is saved by value."""

    def __init__(self, reads: Reads) -> None:
        self.module = sys.modules["__main__"]
        self.scope, self._reads = vars(self.module), reads
        self._file = self.scope.get("__file__") or ""
        self._lines: list[str | None] = list(linecache.getlines(self._file))
        for node in ast.walk(ast.parse(self._text(1, None))):
            if isinstance(node, ast.ClassDef):
                self._drop_unread_members(node)
        self._numbers = [number for number, line in enumerate(self._lines, 1) if line is not None]
        self._lines = list(self._text(1, None).splitlines(keepends=True))
        body = list(map(self._absolute, ast.parse(self._text(1, None)).body))
        named = {name for node in body if isinstance(node, _DEFINITIONS + _IMPORTS) for name in binds(node)}
        rebound = {
            name for node in body if not isinstance(node, _DEFINITIONS + _IMPORTS) for name in binds(node)
        }
        known = (
            named | {name for name, value in self.scope.items() if is_literal(value)} | set(vars(builtins))
        )
        self._statements = [
            node
            for node in body
            if isinstance(node, _IMPORTS)
            or (isinstance(node, _DEFINITIONS) and node.name not in rebound and self._can_run(node, known))
            or (isinstance(node, ast.Expr) and self._registers(node) and self._can_run(node, known))
        ]
        self.defined = {node.name for node in self._statements if isinstance(node, _DEFINITIONS)}

    def _text(self, first: int, last: int | None) -> str:
        return "".join(filter(None, self._lines[first - 1 : last]))

    def _absolute(self, node: ast.stmt) -> ast.stmt:
        """A relative import, as a module that runs under `-m` has them, by its full name."""
        if isinstance(node, ast.ImportFrom) and node.level and (package := self.scope.get("__package__")):
            parent = package.rsplit(".", node.level - 1)[0]
            node.module, node.level = ".".join(filter(None, (parent, node.module))), 0
        return node

    def _drop_unread_members(self, definition: ast.ClassDef) -> None:
        """A method that the call cannot reach keeps only its name, and so does an attribute."""
        reads = self._reads
        if definition.name in reads.mentioned:  # the call may make an object of this class
            return
        for node in definition.body:
            first, indent = _first_line(node), " " * node.col_offset
            if first == definition.lineno or sum(_first_line(x) == first for x in definition.body) > 1:
                continue
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                is_reached = (self._file, first) in reads.functions or node.name in reads.read - {"__init__"}
                if is_reached or _CALLED_FROM_OUTSIDE.fullmatch(node.name):
                    continue
                stub = f"def {node.name}(*args, **kwargs): raise NotImplementedError('left out')"
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and len(binds(node)) == 1:
                (name,), values = (
                    binds(node),
                    [x.value for x in ast.walk(node.value) if isinstance(x, ast.Constant)],
                )
                if reads.keeps(name, values, of_module=isinstance(node.value, ast.Constant)):
                    continue
                stub = f"{name}{': object' * isinstance(node, ast.AnnAssign)} = None"
            else:
                continue
            indent = re.split(r"\S", self._lines[first - 1] or indent, maxsplit=1)[0]
            last = node.end_lineno or first
            self._lines[first - 1 : last] = [f"{indent}{stub}\n", *[None] * (last - first)]

    def _can_run(self, node: ast.stmt, known: set[str]) -> bool:
        return names_in(node, "LOAD_NAME") & self.scope.keys() <= known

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
            wanted = roots.union(*(names_in(x, "GLOBAL") | names_in(x, "LOAD_NAME") for x in kept))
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
        return "\n\n" + self._text(_first_line(node), node.end_lineno).rstrip() + "\n\n"

    def origins(self, statements: Sequence[ast.stmt], text: str) -> str:
        """The comment by which `script_lines` leads from the lines of `text` back to the script's."""
        shifts: dict[int, int] = {}
        for node in (x for x in statements if isinstance(x, _DEFINITIONS)):
            if (start := text.find("\n" + self.source(node).strip("\n"))) >= 0:
                numbers = self._numbers[_first_line(node) - 1 : node.end_lineno]
                shifts |= {
                    line: number - line for line, number in enumerate(numbers, text.count("\n", 0, start) + 2)
                }
        # Lines follow each other in both files, except where a method was left out.
        starts = {line: line + shift for line, shift in shifts.items() if shifts.get(line - 1) != shift}
        return ORIGINS + json.dumps([Path(self._file).name, max(shifts), starts]) + "\n" if starts else ""
