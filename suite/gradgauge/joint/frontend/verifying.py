"""Checking a new trace, forward and backward, against an eager run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradgauge import compat
from gradgauge.joint.autograd.derive import Deriver, TracedGraph
from gradgauge.joint.frontend.eager_run import EagerRun, Mismatch, cotangent, paired
from gradgauge.joint.frontend.output_spec import Plain
from gradgauge.joint.frontend.substitute import CallResult, substituting
from gradgauge.joint.frontend.trace import Write
from gradgauge.joint.ir.agreement import Replay, same_draws
from gradgauge.joint.ir.lines import SourceLine, refusal

_DIGITS = 0.6


def verify(
    deriver: Deriver,
    traced: TracedGraph,
    backward: TracedGraph | None,
    called: CallResult,
    writes: Sequence[Write],
    eager: EagerRun,
    known: dict[int, Tensor],
    names: Sequence[str],
) -> None:
    """`known` are the real values of the joint graph's inputs."""
    line: SourceLine | None = None
    try:
        expected = _eager_outputs(deriver, traced, called, writes, eager, names)
        labels = ["a result"] * len(expected)
        for write in writes:
            labels[write.output] = f"the new value of {names[write.input]}"
        numbers = list(traced.numbers)
        if backward:
            cotangents, gradients = _eager_gradients(traced, backward, expected, eager, names)
            known.update(zip(backward.inputs, cotangents, strict=True))
            labels += [f"the gradient of {names[traced.reached()[n].number]}" for n in backward.answers or ()]
            expected, numbers = [*expected, *gradients], [*numbers, *backward.numbers]
        program, taken = deriver.recorder.joint_graph.cut([*numbers, *traced.drawn])
        replay = Replay(program, [known[number] for number in taken[: len(program.inputs)]], deriver.examples)
        if found := replay.first_mismatch(replay.run(), expected, _DIGITS):
            step = deriver.recorder.joint_graph.values[numbers[found[0]]].step
            line = step.line if step else None
            raise Mismatch(f"{labels[found[0]]} is {found[1]}")
    except Mismatch as mismatch:
        remedy = (
            "Look for state that changes by itself, such as a clock or an iterator, and pass its value in"
        )
        raise refusal(f"its trace differs from eager: {mismatch}", remedy, line) from None


def _eager_outputs(
    deriver: Deriver,
    traced: TracedGraph,
    called: CallResult,
    writes: Sequence[Write],
    eager: EagerRun,
    names: Sequence[str],
) -> list[Tensor | None]:
    expected: list[Tensor | None] = [None] * len(traced.outputs)
    for mine, theirs in paired(called.effects, eager.called.effects, deriver.examples):
        fake = traced.outputs[mine.place]
        if isinstance(theirs, Plain):
            expected[mine.place] = torch.tensor(theirs.value, dtype=fake.dtype, device=fake.device)
        else:
            expected[mine.place] = output = eager.called.outputs[theirs.place]
            if output.requires_grad != fake.requires_grad:
                raise Mismatch(f"a result has requires_grad={fake.requires_grad}")
    written = {write.input: write for write in writes}
    for place, (before, after) in enumerate(zip(eager.inputs, eager.copies, strict=True)):
        if place in written:
            expected[written[place].output] = after
        elif before.shape != after.shape or not ((before == after) | (before != before)).all():
            raise Mismatch(f"eager changes {names[place]} in a way that cannot be traced")
    return expected


def _eager_gradients(
    traced: TracedGraph,
    backward: TracedGraph,
    outputs: Sequence[Tensor | None],
    eager: EagerRun,
    names: Sequence[str],
) -> tuple[list[Tensor], list[Tensor]]:
    """Seeded cotangents, and eager's gradient for each that the traced backward gives."""
    given = [
        y for y, fake in zip(outputs, traced.outputs, strict=True) if fake.requires_grad and y is not None
    ]
    cotangents = [cotangent(y, seed) for seed, y in enumerate(given)]
    wanted = {place: leaf for place, leaf in enumerate(eager.leaves) if leaf.requires_grad and leaf.is_leaf}
    with eager.scene(), substituting(), same_draws(eager.inputs), compat.no_autocast():
        found = torch.autograd.grad(given, list(wanted.values()), cotangents, allow_unused=True)
    gradients = {
        place: gradient for place, gradient in zip(wanted, found, strict=True) if gradient is not None
    }
    sources = traced.reached()
    answered = [sources[n].number for n in backward.answers or ()]
    for place in set(gradients) ^ set(answered):
        raise Mismatch(f"only one of them has a gradient for {names[place]}")
    return cotangents, [gradients[place] for place in answered]
