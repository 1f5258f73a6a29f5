"""Python source that remembers where each line came from.

Edits work on the text, at the places that its syntax tree gives, so comments and layout survive.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

# A decorator with one of these words makes its function matter, even if nothing names it.
_REGISTERS = re.compile(r"register|impl|custom_op|define")
_NEEDLESS_IMPORTS = re.compile(r"gradgauge|torch|typing|collections|functools|math|pathlib")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Place = tuple[int, int]


@dataclass(frozen=True)
class Edit:
    """Places are a line, from zero, and an offset in its UTF-8 bytes. `text` stood `moved_up` lower."""

    start: Place
    stop: Place
    text: str
    moved_up: int = 0

    @classmethod
    def of(cls, first: Any, text: str, last: Any = None) -> "Edit":
        """Replaces a node, or everything from one node to another."""
        last = last or first
        decorators = getattr(first, "decorator_list", ())
        line = decorators[0].lineno if decorators else first.lineno
        return cls((line - 1, first.col_offset), (last.end_lineno - 1, last.end_col_offset), text)


@dataclass(frozen=True)
class Listing:
    """Each origin is as `file.py:12`, or empty for a line of our own."""

    lines: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()

    @classmethod
    def of(cls, text: str, file: str = "") -> "Listing":
        lines = tuple(re.split(r"\r\n?|\n", text))
        return cls(lines, tuple(f"{file}:{n}" if file else "" for n in range(1, len(lines) + 1)))

    @classmethod
    def _from_pairs(cls, pairs: Iterable[tuple[str, str]]) -> "Listing":
        return cls(*zip(*pairs, strict=True))

    def __add__(self, other: "Listing") -> "Listing":
        return Listing(self.lines + other.lines, self.origins + other.origins)

    @cached_property
    def text(self) -> str:
        return "\n".join(self.lines)

    @property
    def tree(self) -> ast.Module:
        return ast.parse(self.text)

    def edited(self, edits: Iterable[Edit]) -> "Listing":
        """The edits must not overlap."""
        lines, origins = list(self.lines), list(self.origins)
        for edit in sorted(edits, key=lambda edit: edit.start, reverse=True):
            (first, begin), (last, end) = edit.start, edit.stop
            new = (
                lines[first].encode()[:begin].decode() + edit.text + lines[last].encode()[end:].decode()
            ).split("\n")
            lines[first : last + 1] = new
            origins[first : last + 1] = [
                origins[min(last, first + edit.moved_up + n)] for n in range(len(new))
            ]
        return Listing(tuple(lines), tuple(origins))

    def without_lines(self, numbers: set[int]) -> "Listing":
        pairs = enumerate(zip(self.lines, self.origins, strict=True))
        return self._from_pairs(pair for number, pair in pairs if number not in numbers)

    def without_passes(self) -> "Listing":
        """A deleted statement leaves a `pass`, which only an otherwise empty block needs."""
        spare: set[int] = set()
        for block in blocks(self.tree):
            passes = [node.lineno - 1 for node in block if isinstance(node, ast.Pass)]
            passes = [line for line in passes if self.lines[line].partition("#")[0].strip() == "pass"]
            spare.update(passes[len(passes) == len(block) :])
        return self.without_lines(spare)

    def pruned(self, roots: Iterable[str], *, effects: bool = True) -> "Listing":
        """Only what these names need, and with `effects`, whatever may change global state."""
        statements = [node for node in self.tree.body if not _is_inert(node)]
        kept = {node for node in statements if _is_directive(node) or (effects and _has_effect(node))}
        wanted = {*roots, *(name for node in kept for name in uses(node))}
        bound = {node: binds(node) for node in statements}
        while found := [node for node in statements if node not in kept and bound[node] & wanted]:
            kept.update(found)
            wanted.update(name for node in found for name in uses(node))
        return self._laid_out([node for node in statements if node in kept])

    def _laid_out(self, statements: list[ast.stmt]) -> "Listing":
        pairs: list[tuple[str, str]] = []
        imports: set[str] = set()
        before, done = "", 0
        # An import may rise above definitions, but not above a statement that could change what it finds.
        top = list(takewhile(lambda node: isinstance(node, _DEFINITIONS) or _is_import(node), statements))
        for node in sorted(statements, key=lambda n: (not _is_future(n), not (_is_import(n) and n in top))):
            span = Edit.of(node, "")
            start, stop = span.start[0], span.stop[0] + 1
            kind = "definition" if hasattr(node, "body") else "import" if _is_import(node) else "statement"
            if (kind == "import" and ast.dump(node) in imports) or stop == done:  # the latter: `a; b`
                continue
            imports.update([ast.dump(node)] if kind == "import" else ())
            while start and self.lines[start - 1].startswith("# ") and start != done:
                start -= 1
            if before:
                pairs += [("", "")] * (2 if "definition" in (kind, before) else kind != before)
            pairs += zip(self.lines[start:stop], self.origins[start:stop], strict=True)
            before, done = kind, stop
        return self._from_pairs(pairs)


def blocks(tree: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, field, None), list) and block:
                yield block


def uses(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def words(text: str) -> set[str]:
    return set(re.findall(r"[^\W\d]\w*", text))


def binds(node: ast.AST) -> set[str]:
    """The names that a statement gives a value in its own scope."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.Lambda | ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in binds(child)}


def _is_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def _is_directive(node: ast.stmt) -> bool:
    return _is_future(node) or (isinstance(node, ast.ImportFrom) and node.names[0].name == "*")


def _is_inert(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'"
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _has_effect(node: ast.stmt) -> bool:
    if isinstance(node, _DEFINITIONS):
        return any(_REGISTERS.search(ast.unparse(decorator)) for decorator in node.decorator_list)
    if isinstance(node, ast.Import):  # it may register ops or backends
        return not all(_NEEDLESS_IMPORTS.fullmatch(alias.name.partition(".")[0]) for alias in node.names)
    if isinstance(node, ast.Assign):
        return not all(map(binds, node.targets))
    return not isinstance(node, ast.ImportFrom | ast.AnnAssign)
