"""Weights, buffers, Python numbers and submodules that change after warm-up."""

from collections.abc import Iterator
from dataclasses import replace

from torch.nn.parallel import DistributedDataParallel

from gradgauge.base.objects import pytree
from gradgauge.case import Inputs
from gradgauge.probes.context import GIVEN, ProbeContext, evenly_spaced
from gradgauge.steps.call import Call, Series
from gradgauge.steps.changes import MoveValues, Replace, SetNumber

_MOST_TRIED = 16  # numbers of each sort, since each costs a run in eager
# Dynamo treats a number as a constant, then as an input, and may go stale only after that.
_TURNS = (1, 2, 3, 4)


def series(context: ProbeContext) -> Iterator[Series]:
    held = tuple(name for name, tensor in context.model.tensors.items() if tensor.is_leaf)
    calls = context.warmed_up
    for turn, label in enumerate(("moved in place", "moved through .data") if held else ()):
        calls += _after(Call(f"weights and buffers {label}", (MoveValues(held, turn, bool(turn)),)))
    calls += _argument_numbers(context)
    calls += _held_numbers(context)
    yield Series([*calls, *_replacements(context)])


def _after(change: Call) -> list[Call]:
    return [change, replace(GIVEN, label=change.label, about=change.about, invented=True)]


def _value(first: float, turn: int) -> float:
    if type(first) is int:
        return first + turn
    return first * (1 - turn / 4 if turn < 4 else 1 / 8) if first else turn / 8


def _argument_numbers(context: ProbeContext) -> list[Call]:
    inputs = context.prepared.inputs
    leaves = [leaf for _, leaf in pytree.named_leaves(inputs, "")]

    def call(places: list[int], turn: int) -> Call:
        numbered = iter(range(len(leaves)))
        moved: Inputs = pytree.map_leaves(
            lambda x: _value(x, turn) if next(numbered) in places else x, inputs
        )
        return replace(GIVEN, label=f"new numbers in the arguments, {turn} of 4", inputs=moved, invented=True)

    numbers = evenly_spaced([n for n, leaf in enumerate(leaves) if type(leaf) in (int, float)], _MOST_TRIED)
    places = [place for place in numbers if context.matters(call([place], _TURNS[-1]))]
    return [call(places, turn) for turn in _TURNS] if places else []


def _held_numbers(context: ProbeContext) -> list[Call]:
    values = {name: edge.value for name, edge in context.model.numbers.items()}
    # torch's own layers hold many sizes and epsilons, which nobody changes.
    layers = {name for name, m in context.model.modules.items() if type(m).__module__.startswith("torch.")}
    own = [name for name in values if name.rpartition(".")[0] not in layers]
    sorts = (
        [name for name in own if type(values[name]) is float],
        [name for name in own if type(values[name]) is int],
        [name for name in values if name not in own and type(values[name]) is float and values[name] > 1e-3],
    )

    def change(names: list[str], turn: int) -> Call:
        steps = tuple(SetNumber(name, _value(values[name], turn)) for name in names)
        about = ", ".join(f"{step.name} = {step.value:.3g}" for step in steps[:3]) + ", ..." * (
            len(steps) > 3
        )
        return Call(f"new numbers in the model, {turn} of 4", steps, about=about)

    tried = (name for names in sorts for name in evenly_spaced(names, _MOST_TRIED))
    names = [name for name in tried if context.matters(*_after(change([name], _TURNS[-1])))]
    return [call for turn in _TURNS for call in _after(change(names, turn))] if names else []


def _replacements(context: ProbeContext) -> Iterator[Call]:
    modules = context.model.modules
    if any(isinstance(module, DistributedDataParallel) for module in modules.values()):
        return  # it reduces the gradients of the parameters that it was made with, and forbids others
    parameters = [name for name in context.parameters if name in context.model.registered]
    owners = [name.rpartition(".")[0] for name in parameters]
    layers = [name for name in owners if name and name not in context.model.roots]
    for what, names in (("parameter", parameters[-1:]), ("submodule", layers[:1])):
        for name in names:
            owner, _, member = name.rpartition(".")
            if owner in modules:
                calls = _after(Call(f"a {what} replaced", (Replace(owner, member),), about=name))
                yield from calls if context.matters(*calls) else ()
