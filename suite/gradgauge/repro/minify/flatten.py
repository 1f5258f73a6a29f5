"""A part of a recorded program, as a spec of its own."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gradgauge.repro.emit import script
from gradgauge.repro.emit.examples import variable
from gradgauge.repro.emit.spec import ArgumentSource, Input, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.repro.minify.op_list import SLOT, Op, OpList, Part
from gradgauge.repro.source.listing import Listing, binds
from gradgauge.repro.source.literals import Unwritable


def flattened(base: ReproSpec, program: OpList, part: Part) -> ReproSpec:
    """The base's calls, put to the part."""
    taken = {*script.RESERVED, *binds(base.source.tree)}

    def fresh(label: str) -> str:
        taken.add(name := variable(label, taken))
        return name

    function = fresh("shrunk")
    values = {number: program.values[number] for number in part.inputs}
    names = {
        number: fresh(value.label or f"x{index}") for index, (number, value) in enumerate(values.items())
    }
    labels = {number: value.label or names[number] for number, value in values.items()}
    made = (result for op in part.ops for result in op.results if result is not None)
    names |= {number: fresh(f"t{index}") for index, number in enumerate(made, start=1)}

    def following(chosen: Collection[str]) -> tuple[str, ...]:
        return tuple(labels[number] for number, value in values.items() if value.follows(chosen))

    def feeding(chosen: Collection[str]) -> tuple[str, ...]:
        indices = [index for index, (_, fed) in enumerate(part.outputs) if not fed.isdisjoint(chosen)]
        return tuple(f"output[{index}]" if part.outputs[1:] else "output" for index in indices)

    def translated(step: ScriptCall) -> ScriptCall:
        moves = (replace(m, of=m.of and feeding(m.of), wrt=m.wrt and following(m.wrt)) for m in step.moves)
        flags = {"wanted": following(step.wanted), "targets": following(step.targets)}
        return replace(step, moves=tuple(moves), training=None, **flags)  # type: ignore[arg-type]

    (series,) = base.series
    if transform := series.transform:
        wanted = following([*transform.wanted, *(base.as_given if transform.with_parameters else ())])
        transform = replace(transform, wanted=wanted, with_parameters=False)
    args = tuple(names[number] + ("" if value.is_leaf else ".clone()") for number, value in values.items())
    examples = tuple(
        ArgumentSource(
            tuple(Input(names[n], labels[n], v.data[index], v.device) for n, v in values.items()), args
        )
        for index in range(len(base.examples))
    )
    lines, origins = zip(*_function(function, part, names), strict=True)
    return replace(
        base,
        source=base.source + Listing(lines, origins),
        model=function,
        is_case=False,
        shortcut=None,
        holders={},
        has_loss=False,
        placement="",
        examples=examples,
        series=(ScriptSeries(tuple(map(translated, series.steps)), transform),),
        as_given=following(base.as_given),
    )


def _function(name: str, part: Part, names: dict[int, str]) -> Iterator[tuple[str, str]]:
    yield f"def {name}({', '.join(names[number] for number in part.inputs)}):", ""
    context = ""
    for op in part.ops:
        if op.context and op.context != context:
            yield f"    with {op.context}:", ""
        context = op.context
        remark = f"  # {op.origin}" if op.origin and op.origin.isprintable() else ""
        yield f"{'    ' * (1 + bool(context))}{_statement(op, names)}{remark}", op.origin
    yield f"    return {', '.join(names[number] for number, _ in part.outputs) or '()'}", ""


def _statement(op: Op, names: dict[int, str]) -> str:
    if op.text is None:
        raise Unwritable(f"{op.name} takes an argument that cannot be written as source")
    operands = [*(names[operand] for operand in op.operands), ""]
    text = "".join(piece + operand for piece, operand in zip(op.text.split(SLOT), operands, strict=True))
    targets = ["_" if result is None else names[result] for result in op.results]
    if set(targets) <= {"_"}:
        return text
    return f"{', '.join(targets)}{',' if op.unpacks and len(targets) == 1 else ''} = {text}"
