"""Drafts that are simpler than a given one in one respect. Each comes with a key that says which."""

import ast
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradgauge.repro import edits
from gradgauge.repro.draft import Draft, Example, Input, Move
from gradgauge.repro.listing import Edit, Listing, uses
from gradgauge.repro.literals import MOST_WRITTEN_OUT

# A draft is made only when its turn comes, since most keys have been tried before.
Offers = Iterator[tuple[Hashable, Callable[[], Draft]]]


def scaffolding(draft: Draft) -> Offers:
    if draft.shortcut:
        yield "shortcut", lambda: replace(draft, model=draft.shortcut or "", is_case=False, shortcut=None)
    yield "effects", lambda: draft.tidy(effects=False)
    yield "setup", lambda: replace(draft, recipe=replace(draft.recipe, optional_setup=()))
    yield "adapter", lambda: replace(draft, adapted=False)
    yield "loss", lambda: replace(draft, has_loss=False)


def calls(draft: Draft) -> Offers:
    *earlier, last = draft.steps
    if last.moves:
        forward = Move("forward")
        for moves in ((forward,), (forward, Move("grad", what="gradient"))):
            if len(moves) < len(last.moves):
                plain = replace(last, moves=moves, label="autograd.grad" if moves[1:] else "forward")
                yield len(moves), partial(draft.with_steps, [*earlier, plain])
    yield "alike", lambda: draft.with_steps([last] * len(draft.steps))


def source(draft: Draft) -> Offers:
    def edited(*changes: Edit) -> Draft:
        return replace(draft, source=draft.source.edited(changes).without_passes())

    def with_model(edit: Edit) -> Draft:
        return replace(draft, model=Listing.of(draft.model).edited([edit]).text)

    for edit in edits.counts(Listing.of(draft.model)):
        yield (draft.model, edit), partial(with_model, edit)
    for edit in (*edits.counts(draft.source), *edits.edits(draft.source)):
        old = draft.source.lines[edit.start[0] : edit.stop[0] + 1]
        yield (old, edit.start[1], edit.stop[1], edit.text), partial(edited, edit)
    for changes in edits.aliases(draft.source):
        yield draft.source.lines[changes[0].start[0]], partial(edited, *changes)


def _with_examples(draft: Draft, change: Callable[[Example], Example]) -> Draft:
    return replace(draft, examples=tuple(change(example).without_unused() for example in draft.examples))


def _with_inputs(draft: Draft, change: Callable[[Input], Input]) -> Draft:
    return _with_examples(draft, lambda example: replace(example, inputs=tuple(map(change, example.inputs))))


def inputs(draft: Draft) -> Offers:
    """Leaves in place of copies, and no arguments that the function ignores."""

    def as_leaf(name: str) -> Draft:
        def change(example: Example) -> Example:
            return replace(
                example, args=tuple(name if arg == f"{name}.clone()" else arg for arg in example.args)
            )

        return _with_examples(draft, change)

    def without(parameters: ast.arguments, place: int, index: int) -> Draft:
        listed = parameters.args
        rest = ", ".join(ast.unparse(each) for each in listed if each is not listed[place])
        fewer = _with_examples(draft, lambda e: replace(e, args=e.args[:index] + e.args[index + 1 :]))
        return replace(fewer, source=draft.source.edited([Edit.of(listed[0], rest, listed[-1])]))

    example = draft.examples[0]
    for each in example.inputs:
        yield ("leaf", each.name), partial(as_leaf, each.name)
    for node in ast.walk(draft.source.tree):
        if (
            isinstance(node, ast.FunctionDef)
            and node.name in (draft.model, "forward")
            and not node.args.defaults
        ):
            offset, used = len(node.args.args) - len(example.args), uses(node)
            for place, parameter in enumerate(node.args.args):
                if parameter.arg not in used and 0 <= offset <= min(place, 1):
                    yield (node.name, parameter.arg), partial(without, node.args, place, place - offset)


def _narrowed(data: Tensor, axes: list[int], size: int, from_end: bool) -> Tensor:
    for axis in axes:
        data = data.narrow(axis, data.shape[axis] - size if from_end else 0, size)
    return data.clone()


def sizes(draft: Draft) -> Offers:
    """A size shrinks wherever it occurs: in the inputs, and if that is not enough, in the source too."""

    def resized(
        old: int, new: int, from_end: bool, in_source: bool, only: tuple[str, int] | None = None
    ) -> Draft:
        def change(each: Input) -> Input:
            axes = [axis for axis, size in enumerate(each.data.shape) if size == old]
            axes = [axis for axis in axes if only in (None, (each.name, axis))]
            data = _narrowed(each.data, axes, new, from_end) if axes else each.data
            if not only and data.dtype == torch.int64 and data.numel() and new <= data.max() < old:
                data = data % new  # indices into something of this size
            return each if data is each.data else replace(each, data=data, made_by=None)

        def renumbered(listing: Listing) -> Listing:
            found = edits.integers(listing) if in_source else []
            return listing.edited(Edit.of(node, str(new)) for value, node in found if value == old)

        model = renumbered(Listing.of(draft.model)).text
        return replace(_with_inputs(draft, change), source=renumbered(draft.source), model=model)

    written = {
        value for listing in (draft.source, Listing.of(draft.model)) for value, _ in edits.integers(listing)
    }
    present = {size for each in draft.inputs for size in each.data.shape}
    for old in sorted(present | (written if draft.is_case else set()), reverse=True):
        for new in sorted({1, 2, (old + 1) // 2, old - 1} if old < 8 else {1, 2, (old + 1) // 2}):
            for in_source in (False, True) if old in written else (False,):
                for from_end in (False, True) if 0 < new < old else ():
                    yield (old, new, from_end, in_source), partial(resized, old, new, from_end, in_source)
    for each in draft.examples[0].inputs:
        for axis, old in enumerate(each.data.shape):
            for from_end in (False, True) if old > 1 else ():
                only = each.name, axis
                yield (only, from_end), partial(resized, old, 1, from_end, False, only)


def values(draft: Draft) -> Offers:
    """Numbers that are short to write."""

    def drawn(name: str | None, draw: str) -> Draft:
        def change(each: Input) -> Input:
            is_long = each.data.numel() > MOST_WRITTEN_OUT // 4 and each.data.is_floating_point()
            if not is_long or name not in (None, each.name) or (each.made_by or "").startswith("torch.rand"):
                return each
            where = "" if each.device == "cpu" else f", device={each.device!r}"
            return replace(each, made_by=f"{draw}({tuple(each.data.shape)}, dtype={each.data.dtype}{where})")

        return _with_inputs(draft, change)

    def rounded(digits: int) -> Draft:
        def change(each: Input) -> Input:
            data = each.data
            if (
                not (data.is_floating_point() or data.is_complex())
                or data.is_sparse
                or not data.is_contiguous()
            ):
                return each
            parts = torch.view_as_real(data.resolve_conj()) if data.is_complex() else data
            parts = parts.double().round(decimals=digits).to(parts.dtype)
            return replace(each, data=torch.view_as_complex(parts) if data.is_complex() else parts)

        return _with_inputs(draft, change)

    for name in (None, *(each.name for each in draft.examples[0].inputs)):
        for draw in ("torch.randn", "torch.rand"):
            yield (name, draw), partial(drawn, name, draw)
    for digits in (1, 3):
        yield digits, partial(rounded, digits)
