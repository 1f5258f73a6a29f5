"""A part of a recorded program, as a spec of its own."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.examples import variable
from gradgauge.diagnosis.repro.emit.spec import ArgumentSource, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.diagnosis.repro.minify.op_list import SLOT, Op, OpList, Part
from gradgauge.diagnosis.repro.source.listing import Listing, binds
from gradgauge.diagnosis.repro.source.literals import Unwritable
from gradgauge.steps.spelling import Input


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

    def renamed(step: Any) -> Any:
        renamers = {"outputs": feeding, "wrt": following}
        chosen = {field: getattr(step, field, None) for field in renamers}
        return replace(step, **{field: renamers[field](names) for field, names in chosen.items() if names})

    def translated(call: ScriptCall) -> ScriptCall:
        wanted, targets = following(call.wanted), following(call.targets)
        return replace(
            call, steps=tuple(map(renamed, call.steps)), wanted=wanted, targets=targets, training=None
        )

    (series,) = base.series
    if transform := series.transform:  # the parameters become arguments
        transform = replace(
            transform, wrt=following([*transform.wrt, *(base.as_given if transform.around else ())])
        )
    args = tuple(names[number] + ("" if value.is_leaf else ".clone()") for number, value in values.items())
    examples = []
    for index in range(len(base.examples)):
        inputs = (Input(names[n], labels[n], v.data[index], v.device) for n, v in values.items())
        examples.append(ArgumentSource(tuple(inputs), args))
    lines, origins = zip(*_function(function, part, names), strict=True)
    return replace(
        base,
        source=base.source + Listing(lines, origins),
        model=function,
        is_case=False,
        shortcut=None,
        holders={},
        places={},
        has_loss=False,
        placement="",
        examples=tuple(examples),
        series=(ScriptSeries(tuple(map(translated, series.calls)), transform),),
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
