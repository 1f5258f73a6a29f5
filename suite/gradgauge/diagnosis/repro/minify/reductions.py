"""Specs that are simpler than a given one in one respect. Each comes with a key that says which."""

import ast
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradgauge.diagnosis.repro.emit.spec import ArgumentSource, ReproSpec
from gradgauge.diagnosis.repro.source import edits
from gradgauge.diagnosis.repro.source.listing import Edit, Listing, uses
from gradgauge.diagnosis.repro.source.literals import MOST_WRITTEN_OUT
from gradgauge.steps.derivatives import FORWARD_AND_GRAD
from gradgauge.steps.spelling import Input

# A spec is made only when its turn comes, since most keys have been tried before.
Offers = Iterator[tuple[Hashable, Callable[[], ReproSpec]]]


def scaffolding(spec: ReproSpec) -> Offers:
    if spec.shortcut:
        yield "shortcut", lambda: replace(spec, model=spec.shortcut or "", is_case=False, shortcut=None)
    yield "effects", lambda: spec.tidy(effects=False)
    yield "setup", lambda: replace(spec, recipe=replace(spec.recipe, optional_setup=()))
    yield "adapter", lambda: replace(spec, adapted=False)
    yield "loss", lambda: replace(spec, has_loss=False)


def calls(spec: ReproSpec) -> Offers:
    *earlier, last = spec.calls
    for label, steps in (("forward", FORWARD_AND_GRAD[:1]), ("autograd.grad", FORWARD_AND_GRAD)):
        if len(steps) <= len(last.steps) and not spec.series[0].transform:
            yield label, partial(spec.with_calls, [*earlier, replace(last, steps=steps, label=label)])
    yield "alike", lambda: spec.with_calls([last] * len(spec.calls))


def source(spec: ReproSpec) -> Offers:
    def edited(*changes: Edit) -> ReproSpec:
        return replace(spec, source=spec.source.edited(changes).without_passes())

    def with_model(edit: Edit) -> ReproSpec:
        return replace(spec, model=Listing.of(spec.model).edited([edit]).text)

    for edit in edits.counts(Listing.of(spec.model)):
        yield (spec.model, edit), partial(with_model, edit)
    for edit in (*edits.counts(spec.source), *edits.edits(spec.source)):
        old = spec.source.lines[edit.start[0] : edit.stop[0] + 1]
        yield (old, edit.start[1], edit.stop[1], edit.text), partial(edited, edit)
    for changes in edits.aliases(spec.source):
        yield spec.source.lines[changes[0].start[0]], partial(edited, *changes)


def _with_examples(spec: ReproSpec, change: Callable[[ArgumentSource], ArgumentSource]) -> ReproSpec:
    return replace(spec, examples=tuple(change(example).without_unused() for example in spec.examples))


def _with_inputs(spec: ReproSpec, change: Callable[[Input], Input]) -> ReproSpec:
    return _with_examples(spec, lambda example: replace(example, inputs=tuple(map(change, example.inputs))))


def inputs(spec: ReproSpec) -> Offers:
    """Leaves in place of copies, and no arguments that the function ignores."""

    def as_leaf(name: str) -> ReproSpec:
        def change(example: ArgumentSource) -> ArgumentSource:
            return replace(
                example, args=tuple(name if arg == f"{name}.clone()" else arg for arg in example.args)
            )

        return _with_examples(spec, change)

    def without(parameters: ast.arguments, place: int, index: int) -> ReproSpec:
        listed = parameters.args
        rest = ", ".join(ast.unparse(each) for each in listed if each is not listed[place])
        fewer = _with_examples(spec, lambda e: replace(e, args=e.args[:index] + e.args[index + 1 :]))
        return replace(fewer, source=spec.source.edited([Edit.of(listed[0], rest, listed[-1])]))

    example = spec.examples[0]
    for each in example.inputs:
        yield ("leaf", each.name), partial(as_leaf, each.name)
    for node in ast.walk(spec.source.tree):
        if (
            isinstance(node, ast.FunctionDef)
            and node.name in (spec.model, "forward")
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


def sizes(spec: ReproSpec) -> Offers:
    """A size shrinks wherever it occurs: in the inputs, and if that is not enough, in the source too."""

    def resized(
        old: int, new: int, from_end: bool, in_source: bool, only: tuple[str, int] | None = None
    ) -> ReproSpec:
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

        model = renumbered(Listing.of(spec.model)).text
        return replace(_with_inputs(spec, change), source=renumbered(spec.source), model=model)

    written = {
        value for listing in (spec.source, Listing.of(spec.model)) for value, _ in edits.integers(listing)
    }
    present = {size for each in spec.inputs for size in each.data.shape}
    for old in sorted(present | (written if spec.is_case else set()), reverse=True):
        for new in sorted({1, 2, (old + 1) // 2, old - 1} if old < 8 else {1, 2, (old + 1) // 2}):
            for in_source in (False, True) if old in written else (False,):
                for from_end in (False, True) if 0 < new < old else ():
                    yield (old, new, from_end, in_source), partial(resized, old, new, from_end, in_source)
    for each in spec.examples[0].inputs:
        for axis, old in enumerate(each.data.shape):
            for from_end in (False, True) if old > 1 else ():
                only = each.name, axis
                yield (only, from_end), partial(resized, old, 1, from_end, False, only)


def values(spec: ReproSpec) -> Offers:
    """Numbers that are short to write."""

    def drawn(name: str | None, draw: str) -> ReproSpec:
        def change(each: Input) -> Input:
            is_long = each.data.numel() > MOST_WRITTEN_OUT // 4 and each.data.is_floating_point()
            if not is_long or name not in (None, each.name) or (each.made_by or "").startswith("torch.rand"):
                return each
            where = "" if each.device == "cpu" else f", device={each.device!r}"
            return replace(each, made_by=f"{draw}({tuple(each.data.shape)}, dtype={each.data.dtype}{where})")

        return _with_inputs(spec, change)

    def rounded(digits: int) -> ReproSpec:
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

        return _with_inputs(spec, change)

    for name in (None, *(each.name for each in spec.examples[0].inputs)):
        for draw in ("torch.randn", "torch.rand"):
            yield (name, draw), partial(drawn, name, draw)
    for digits in (1, 3):
        yield digits, partial(rounded, digits)
