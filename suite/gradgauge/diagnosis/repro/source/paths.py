"""Expressions that reach the case's objects in a script, where the case is built anew."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from gradgauge.base.objects.walk import ATOMS, Edge, edges
from gradgauge.case import Case
from gradgauge.diagnosis.repro.source.bundle import Bundle


class Paths:
    """The shortest expression for each object. The callable's own come before the arguments'."""

    def __init__(self, case: Case, bundle: Bundle) -> None:
        self._bundle = bundle
        self._found: dict[int, tuple[str, Any]] = {}  # holds the objects, so that no id is reused
        self._places: dict[tuple[int, Any], str] = {}
        given = [("given.args", case.args), ("given.kwargs", case.kwargs), ("given.loss", case.loss)]
        for queue in (deque([("model", case.fn)]), deque(given)):
            while queue:
                path, thing = queue.popleft()
                if type(thing) not in ATOMS and id(thing) not in self._found:
                    self._found[id(thing)] = path, thing
                    queue.extend(() if isinstance(thing, Tensor) else self._members(path, thing))

    def of(self, thing: Any) -> str | None:
        return self._found[id(thing)][0] if id(thing) in self._found else None

    def target(self, edge: Edge) -> str | None:
        """The left side of an assignment that replaces the edge's value."""
        return self._places.get(edge.place)

    def _members(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        for edge in edges(thing):
            if edge.scope is not None:
                source = self._bundle.name_of(edge.scope.get("__name__", ""), edge.name)
                target = f"globals()[{source!r}]"
            else:
                source = target = edge.source(path)
            is_writable = isinstance(edge.key, str | int | None) and (
                not edge.step.startswith(".") or not edge.name or edge.name.isidentifier()
            )
            if source and is_writable:
                self._places.setdefault(edge.place, target)
                yield source, edge.value
