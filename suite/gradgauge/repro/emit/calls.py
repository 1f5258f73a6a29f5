"""The parts of a script that differ from cell to cell: inputs, calls, and how the model is compiled."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gradgauge.objects.pytree import is_inexact
from gradgauge.repro.emit.spec import ArgumentSource, Input, Move, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.repro.source.listing import words
from gradgauge.repro.source.literals import as_tuple, tensor_literal


def numbered(stem: str, index: int, count: int) -> str:
    return stem if count == 1 else f"{stem}_{index + 1}"


def _names(example: ArgumentSource) -> str:
    names = [each.name for each in example.inputs if each.label]
    return as_tuple(names) if len(names) < 2 else ", ".join(names)


def arguments(example: ArgumentSource) -> str:
    named = (
        f"{key}={value}" if key.isidentifier() else f"**{{{key!r}: {value}}}"
        for key, value in example.kwargs.items()
    )
    return ", ".join([*example.args, *named])


def _pair(example: ArgumentSource) -> tuple[str, str]:
    return as_tuple(list(example.args)), _dictionary(list(example.kwargs.items()))


def _dictionary(entries: Sequence[tuple[str, str]], *more: str) -> str:
    return "{" + ", ".join([*(f"{key!r}: {value}" for key, value in entries), *more]) + "}"


def _only(tensors: str, names: Sequence[str] | None) -> str:
    return tensors if names is None else f"only({tensors}, {list(names)!r})"


class ScriptWriter:
    """Each method gives the body of one of the script's functions."""

    def __init__(self, spec: ReproSpec) -> None:
        self._spec = spec
        self._switches_mode = any(step.training is not None for step in spec.steps)
        self._shows_state = spec.failing is None or spec.failing.name.endswith(" after the call")

    def inputs(self, example: ArgumentSource) -> Iterator[str]:
        for each in example.inputs:
            made = each.made_by or tensor_literal(each.data, each.device, self._spec.default_dtype)
            yield f"{each.name} = {made}"
        yield f"return {_names(example)}"

    def _unpack(self, step: ScriptCall) -> Iterator[str]:
        examples = self._spec.examples
        if examples[step.example].inputs:
            yield f"{_names(examples[step.example])} = {numbered('inputs', step.example, len(examples))}()"

    def _prepare(self, step: ScriptCall, run: str) -> Iterator[str]:
        inputs = [each for each in self._spec.examples[step.example].inputs if each.label]
        yield from self._unpack(step)
        if self._switches_mode:
            yield f"set_mode(model, {run}, {step.training})"
        if self._spec.holders:
            tensors = _dictionary([(each.label, each.name) for each in inputs], f"**state(model, {run})")
            yield f"wrt = require_grad({tensors}, {list(step.wanted)!r})"
        else:
            wanted = [(i.label, f"{i.name}.requires_grad_()") for i in inputs if i.label in step.wanted]
            yield f"wrt = {_dictionary(wanted)}"
        if step.targets != step.wanted:
            yield f"wrt = {_only('wrt', step.targets)}"

    def call(self, step: ScriptCall, series: ScriptSeries) -> Iterator[str]:
        example = self._spec.examples[step.example]
        if series.transform:
            yield from self._unpack(step)
            yield f"found = run({', '.join(each.name for each in example.inputs if each.label)})"
            yield 'show(seen, "per-sample gradient", found)'
            return
        yield from self._prepare(step, "run")
        for index, move in enumerate(step.moves):
            yield from self._move(step, index, move)
        if self._shows_state:
            yield 'show_state(seen, named(args, "args"), named(kwargs, "kwargs")' + (
                ", state(model, run))" if self._spec.holders else ")"
            )

    def _move(self, step: ScriptCall, index: int, move: Move) -> Iterator[str]:
        if move.kind == "forward":
            yield from self._forward(step, is_second=index > 0)
        elif move.kind == "backward":
            yield f"backward({_only('out', move.of)}{f', {index}' if index > 1 else ''})"
        elif move.kind == "slope":
            example = self._spec.examples[step.example]
            yield "def forward():"
            yield from (f"    {line}" for line in example.derived)
            yield f"    return run({arguments(example)})"
            yield f"seen[{move.what!r}] = slope_ratio(forward, wrt)"
        elif move.kind == "collect":
            yield f"show(seen, {move.what!r}, {{name: leaf.grad for name, leaf in wrt.items()}})"
        else:
            results = _only("out", move.of) if move.after is None else "first"
            is_differentiated = any(later.after == index for later in step.moves)
            name = "first" if is_differentiated else "found"
            yield f"{name} = grad({results}, {_only('wrt', move.wrt)}{move.options})"
            if move.what:
                yield f"show(seen, {move.what!r}, {name})"

    def _forward(self, step: ScriptCall, is_second: bool) -> Iterator[str]:
        example = self._spec.examples[step.example]
        yield from example.derived
        result = f"run({arguments(example)})"
        if self._shows_state:
            yield "args, kwargs = {}, {}".format(*_pair(example))
            result = "run(*args, **kwargs)"
        suffix = ', " of the second forward"' if is_second else ""
        lines = [f'out = outputs(seen, {result}, "output"{suffix})']
        if self._spec.has_loss:
            lines = [
                f"result = {result}",
                f'outputs(seen, result, "output"{suffix})',
                f'out = outputs(seen, given.loss(result), "loss"{suffix})',
            ]
        yield from _within(step.grad_mode, lines)

    def compile(self, series: ScriptSeries) -> Iterator[str]:
        """Compiles in the state of the first call, as a user would."""
        spec, step = self._spec, series.steps[0]
        recipe, example, transform = spec.recipe, spec.examples[step.example], series.transform
        yield from (*recipe.setup, *recipe.optional_setup)
        save = (recipe.save or "") if spec.reloads else ""
        needs_example = recipe.traces or "kwargs" in words(f"{recipe.compile} {save}")
        if needs_example:
            yield from self._unpack(step) if transform else self._prepare(step, "model")
            args, kwargs = _pair(example)
            if transform and transform.around:
                args, kwargs = as_tuple([each.name for each in example.inputs if each.label]), "{}"
            else:
                yield from example.derived
            uses_kwargs = spec.adapted or not recipe.traces
            yield f"args, kwargs = {args}, {kwargs}" if uses_kwargs else f"args = {args}"
        elif self._switches_mode:
            yield f"set_mode(model, model, {step.training})"
        protects = needs_example and spec.holders
        if protects:
            yield "before = snapshot(state(model, model))"
        held = "holders(model)" if spec.holders else "{}"
        if spec.adapted:
            yield f"held = {held}"
        if transform and transform.around:
            yield f"model = {self.transform_name(series)}(model)"
        if spec.adapted:
            yield "model = TensorsOnly(model, held, args, kwargs)"
            yield "args = tuple(tensors_in((args, kwargs)))"
        yield from _within(step.grad_mode if needs_example else None, [f"program = {recipe.compile}"])
        if protects:
            yield "restore(before)"
        layout = "model.layout()" if spec.adapted else "None"
        if spec.reloads:
            yield from save.splitlines()
            yield f"return {layout}"
        else:
            run = self.runnable(layout)
            yield (
                f"return {self.transform_name(series)}({run})"
                if transform and not transform.around
                else f"return {run}"
            )

    def runnable(self, layout: str) -> str:
        runnable = self._spec.recipe.runnable
        return f"with_containers({runnable}, {layout})" if self._spec.adapted else runnable

    def transform_name(self, series: ScriptSeries) -> str:
        return numbered("per_sample", self._spec.series.index(series), len(self._spec.series))

    def transform(self, series: ScriptSeries) -> Iterator[str]:
        """Dynamo must be able to trace the inner functions, so they keep to plain containers."""
        assert series.transform
        example = self._spec.examples[series.steps[0].example]
        inputs = [each for each in example.inputs if each.label]
        names = ", ".join(each.name for each in inputs)
        wanted = [each for each in inputs if each.label in series.transform.wanted]
        others = [each for each in inputs if each not in wanted]
        swaps = series.transform.with_parameters and bool(self._spec.holders)
        if swaps:
            yield "holder = Holder(model, holders(model))"
            yield ""
        yield f"def total({', '.join(['wrt', *(each.name for each in others)])}):"
        yield from (f"    {each.name} = wrt[{each.label!r}]" for each in wanted)
        yield from (f"    {line}" for line in example.derived)
        if swaps:
            yield "    found = {name: wrt[label] for name, label in holder.labels.items()}"
            yield "    return weighted_sum(torch.func.functional_call(holder, found, {}, {}))".format(
                *_pair(example)
            )
        else:
            yield f"    return weighted_sum(model({arguments(example)}))"
        yield ""
        yield f"def gradients({names}):"
        wrt = _dictionary([(each.label, each.name) for each in wanted], *["**holder.detached()"] * swaps)
        yield f"    return torch.func.grad(total)({', '.join([wrt, *(each.name for each in others)])})"
        yield ""
        yield f"def run({names}):"
        batches, dims = zip(*(_batch(each, inputs) for each in inputs), strict=True) if inputs else ((), ())
        yield f'    return torch.vmap(gradients, {dims}, randomness="different")({", ".join(batches)})'
        yield ""
        yield "return run"


def _batch(each: Input, inputs: list[Input]) -> tuple[str, int | None]:
    """An input as a stack of samples, and the dimension to map over."""
    if each.batch_dim is not None:
        return (
            f"{each.name}.movedim({each.batch_dim}, 0).unsqueeze({each.batch_dim % each.data.dim() + 1})",
            0,
        )
    if all(other.batch_dim is None for other in inputs):
        if is_inexact(each.data):
            return f"torch.stack([{each.name}, {each.name} * 0.875])", 0
        if not any(is_inexact(each.data) for each in inputs):
            return f"torch.stack([{each.name}, {each.name}])", 0
    return each.name, None


def _within(context: str | None, lines: list[str]) -> list[str]:
    return [f"with {context}:", *(f"    {line}" for line in lines)] if context else lines


def sequence(names: Sequence[str]) -> str:
    """A list, with its repeats as products."""
    runs = [(name, len(list(alike))) for name, alike in groupby(names)]
    parts = []
    for is_single, group in groupby(runs, lambda run: run[1] == 1):
        members = list(group)
        parts += (
            [f"[{', '.join(name for name, _ in members)}]"]
            if is_single
            else [f"[{n}] * {c}" for n, c in members]
        )
    return " + ".join(parts)
