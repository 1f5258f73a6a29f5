"""Adding and removing the entries of a YAML list in its text, so that all else stays as it was typed."""

import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML, SequenceNode, YAMLError
from ruamel.yaml.tokens import BlockEntryToken


def _yaml() -> Any:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output, yaml.width = False, False, 100
    return yaml


def edited(text: str, removed: Collection[int], added: Sequence[Mapping[str, Any]]) -> str:
    """Every comment stays, even one inside a removed entry."""
    root, tokens = _yaml().compose(text), list(_yaml().scan(text))
    old = _yaml().load(text) or []
    kept = [entry for number, entry in enumerate(old) if number not in removed]
    marks = [(token.start_mark.index, token.end_mark.index) for token in tokens]
    if isinstance(root, SequenceNode) and not root.flow_style:
        dashes = [each.start_mark for each in tokens if isinstance(each, BlockEntryToken)]
        starts = [mark.index for mark in dashes if mark.column == dashes[0].column]
        spans = list(zip(starts, [*starts[1:], len(text)], strict=True))
        cut = [mark for mark in marks if any(spans[n][0] <= mark[0] < spans[n][1] for n in removed)]
        result = _without(text, cut) + _block(added, dashes[0].column)
        try:
            if (_yaml().load(result) or []) == [*kept, *added]:
                return result
        except YAMLError:  # a removed entry had an anchor, or the document has an end marker
            pass
    return _without(text, marks) + _block([*kept, *added], 0)


def _without(text: str, tokens: Collection[tuple[int, int]]) -> str:
    """Of a line that held one of these tokens, only its comment is left."""
    gone = {index for start, end in tokens for index in range(start, end)}
    lines, start = [], 0
    for line in text.splitlines(keepends=True):
        left = "".join(letter for index, letter in enumerate(line, start) if index not in gone)
        start += len(line)
        if left == line or left.strip():
            lines.append((line if left == line else left.strip()).removesuffix("\n") + "\n")
    return "".join(lines)


def _block(entries: Sequence[Mapping[str, Any]], indent: int) -> str:
    stream = io.StringIO()
    if entries:
        _yaml().dump(list(entries), stream)
    return "".join(" " * indent + line for line in stream.getvalue().splitlines(keepends=True))
