"""Smaller versions of Python source, for faults that a straight line of ops does not show."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradgauge.diagnosis.repro.source.listing import Edit, Listing, blocks

_ATOMS = (ast.Name, ast.Call, ast.Attribute, ast.Subscript)


def edits(listing: Listing) -> Iterator[Edit]:
    """Roughly by how much they would save: counts, statements, members, blocks, then expressions."""
    tree = listing.tree
    nodes = list(_code(tree))
    loops = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "range"]
    yield from _smaller([argument for loop in loops for argument in loop.args])
    yield from sorted(_statements(tree), key=lambda edit: edit.start[0] - edit.stop[0])
    for node in nodes:
        yield from _members(node)
    for node in nodes:
        if isinstance(node, ast.With | ast.For | ast.If | ast.While | ast.Try):
            yield replace(_unwrapped(node, listing), moved_up=node.body[0].lineno - node.lineno)
    for node in nodes:
        for part in _parts(node):
            text = ast.unparse(part)
            yield Edit.of(node, text if isinstance(part, _ATOMS) else f"({text})")


def counts(listing: Listing) -> Iterator[Edit]:
    """Each whole number on its own, such as a scenario's number of layers."""
    return _smaller(
        [node.value for node in _code(listing.tree) if isinstance(node, ast.keyword | ast.Assign)]
    )


def aliases(listing: Listing) -> Iterator[list[Edit]]:
    """For each `a = b` that an edit has left, the edits that put `b` in `a`'s place."""
    for function in (node for node in _code(listing.tree) if isinstance(node, ast.FunctionDef)):
        nodes = list(_code(function))
        for node in nodes:
            match node:
                case ast.Assign(targets=[ast.Name(id=alias) as target], value=ast.Name(id=name)):
                    others = [
                        n for n in nodes if isinstance(n, ast.Name) and n.id == alias and n is not target
                    ]
                    if alias != name and all(isinstance(other.ctx, ast.Load) for other in others):
                        yield [Edit.of(node, "pass"), *(Edit.of(other, name) for other in others)]


def integers(listing: Listing) -> list[tuple[int, ast.Constant]]:
    constants = (node for node in _code(listing.tree) if isinstance(node, ast.Constant))
    return [(node.value, node) for node in constants if type(node.value) is int]


def _code(node: ast.AST) -> Iterator[ast.AST]:
    """Every node but those of annotations and f-strings."""
    yield node
    spared = (getattr(node, "annotation", None), getattr(node, "returns", None))
    for child in ast.iter_child_nodes(node):
        if child not in spared and not isinstance(child, ast.JoinedStr):
            yield from _code(child)


def _smaller(nodes: Sequence[ast.AST]) -> Iterator[Edit]:
    for node in nodes:
        if isinstance(node, ast.Constant) and type(node.value) is int and node.value > 1:
            yield from (Edit.of(node, str(value)) for value in sorted({1, node.value // 2}))


def _spans(count: int) -> Iterator[tuple[int, int]]:
    """Halves, then quarters, down to single members."""
    sizes = [(count + 1) // 2] if count else []
    for size in sizes:
        yield from ((start, min(start + size, count)) for start in range(0, count, size))
        sizes += [(size + 1) // 2] if size > 1 else []


def _statements(tree: ast.Module) -> Iterator[Edit]:
    for block in blocks(tree):
        if block is tree.body:  # its definitions and imports go once nothing needs them
            named = ast.FunctionDef | ast.ClassDef | ast.ImportFrom
            yield from (Edit.of(node, "pass") for node in block if not isinstance(node, named))
            continue
        spare = [node for node in block if not isinstance(node, ast.Return | ast.Pass)]
        yield from (Edit.of(spare[start], "pass", spare[stop - 1]) for start, stop in _spans(len(spare)))


def _members(node: ast.AST) -> Iterator[Edit]:
    fields = {ast.Tuple: ["elts"], ast.List: ["elts"], ast.Call: ["args", "keywords"]}.get(type(node), [])
    for field in fields:
        members = getattr(node, field)
        for start, stop in _spans(len(members)) if len(members) > 1 or field == "keywords" else ():
            setattr(node, field, members[:start] + members[stop:])
            text = ast.unparse(node)
            setattr(node, field, members)
            yield Edit.of(node, text)


def _unwrapped(node: Any, listing: Listing) -> Edit:
    depth = node.body[0].col_offset - node.col_offset
    first, *rest = listing.lines[node.body[0].lineno - 1 : node.body[-1].end_lineno]
    return Edit.of(node, "\n".join([first.lstrip(), *(line[depth:] for line in rest)]))


def _parts(node: ast.AST) -> list[ast.expr]:
    """What could stand in an expression's place."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.UnaryOp):
        parts = [node.operand]
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        parts = [node.value]
    elif isinstance(node, ast.Call):
        owner = node.func.value if isinstance(node.func, ast.Attribute) else None
        head = ast.unparse(owner).partition(".")[0] if owner else "torch"
        is_library = head in ("torch", "F", "nn", "functional")
        is_tensor = owner is not None and not (is_library and isinstance(owner, ast.Name | ast.Attribute))
        parts = [*([owner] if owner and is_tensor else []), *node.args[:2]]
    return [part for part in parts if not isinstance(part, ast.Constant | ast.Starred | ast.Tuple)]
