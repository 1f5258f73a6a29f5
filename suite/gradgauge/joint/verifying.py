"""Checking a new trace, forward and backward, against its rehearsal in eager."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradgauge.joint import internals
from gradgauge.joint.agreement import Replay, same_draws
from gradgauge.joint.lines import Line, refusal
from gradgauge.joint.playing import Played, playing
from gradgauge.joint.rehearsal import Mismatch, Rehearsal, cotangent, paired
from gradgauge.joint.staging import Draft, Stager
from gradgauge.joint.templates import Plain
from gradgauge.joint.trace import Write

_DIGITS = 0.6


def verify(
    stager: Stager,
    draft: Draft,
    backward: Draft | None,
    played: Played,
    writes: Sequence[Write],
    eager: Rehearsal,
    known: dict[int, Tensor],
    names: Sequence[str],
) -> None:
    """`known` are the real values of the tape's inputs."""
    line: Line | None = None
    try:
        expected = _eager_outputs(stager, draft, played, writes, eager, names)
        labels = ["a result"] * len(expected)
        for write in writes:
            labels[write.output] = f"the new value of {names[write.input]}"
        numbers = list(draft.numbers)
        if backward:
            tangents, gradients = _eager_gradients(draft, backward, expected, eager, names)
            known.update(zip(backward.inputs, tangents, strict=True))
            labels += [f"the gradient of {names[draft.reached()[n].number]}" for n in backward.answers or ()]
            expected, numbers = [*expected, *gradients], [*numbers, *backward.numbers]
        program, taken = stager.recorder.tape.cut([*numbers, *draft.drawn])
        replay = Replay(program, [known[number] for number in taken[: len(program.inputs)]], stager.examples)
        if found := replay.first_mismatch(replay.run(), expected, _DIGITS):
            step = stager.recorder.tape.values[numbers[found[0]]].step
            line = step.line if step else None
            raise Mismatch(f"{labels[found[0]]} is {found[1]}")
    except Mismatch as mismatch:
        remedy = (
            "Look for state that changes by itself, such as a clock or an iterator, and pass its value in"
        )
        raise refusal(f"its trace differs from eager: {mismatch}", remedy, line) from None


def _eager_outputs(
    stager: Stager,
    draft: Draft,
    played: Played,
    writes: Sequence[Write],
    eager: Rehearsal,
    names: Sequence[str],
) -> list[Tensor | None]:
    expected: list[Tensor | None] = [None] * len(draft.outputs)
    for mine, theirs in paired(played.script, eager.played.script, stager.examples):
        traced = draft.outputs[mine.place]
        if isinstance(theirs, Plain):
            expected[mine.place] = torch.tensor(theirs.value, dtype=traced.dtype, device=traced.device)
        else:
            expected[mine.place] = output = eager.played.outputs[theirs.place]
            if output.requires_grad != traced.requires_grad:
                raise Mismatch(f"a result has requires_grad={traced.requires_grad}")
    written = {write.input: write for write in writes}
    for place, (before, after) in enumerate(zip(eager.inputs, eager.copies, strict=True)):
        if place in written:
            expected[written[place].output] = after
        elif before.shape != after.shape or not ((before == after) | (before != before)).all():
            raise Mismatch(f"eager changes {names[place]} in a way that cannot be traced")
    return expected


def _eager_gradients(
    draft: Draft, backward: Draft, outputs: Sequence[Tensor | None], eager: Rehearsal, names: Sequence[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """Seeded cotangents, and eager's gradient for each that the traced backward gives."""
    given = [
        y for y, fake in zip(outputs, draft.outputs, strict=True) if fake.requires_grad and y is not None
    ]
    tangents = [cotangent(y, seed) for seed, y in enumerate(given)]
    wanted = {place: leaf for place, leaf in enumerate(eager.leaves) if leaf.requires_grad and leaf.is_leaf}
    with eager.scene(), playing(), same_draws(eager.inputs), internals.no_autocast():
        found = torch.autograd.grad(given, list(wanted.values()), tangents, allow_unused=True)
    gradients = {
        place: gradient for place, gradient in zip(wanted, found, strict=True) if gradient is not None
    }
    sources = draft.reached()
    traced = [sources[n].number for n in backward.answers or ()]
    for place in set(gradients) ^ set(traced):
        raise Mismatch(f"only one of them has a gradient for {names[place]}")
    return tangents, [gradients[place] for place in traced]
