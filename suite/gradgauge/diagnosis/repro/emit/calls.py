"""The parts of a script that differ from cell to cell: inputs, calls, and how the model is compiled."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from gradgauge.diagnosis.repro.emit.spec import ArgumentSource, ReproSpec, ScriptCall, ScriptSeries
from gradgauge.diagnosis.repro.source.listing import words
from gradgauge.diagnosis.repro.source.literals import as_tuple, tensor_literal
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.spelling import Spelling, dictionary, within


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


class ScriptWriter:
    """Each method gives the body of one of the script's functions."""

    def __init__(self, spec: ReproSpec) -> None:
        self._spec = spec
        self._switches_mode = any(call.training is not None for call in spec.calls)
        self._shows_state = spec.failing is None or spec.failing.key[0] == "state"

    def inputs(self, example: ArgumentSource) -> Iterator[str]:
        for each in example.inputs:
            made = each.made_by or tensor_literal(each.data, each.device, self._spec.default_dtype)
            yield f"{each.name} = {made}"
        yield f"return {_names(example)}"

    def _unpack(self, call: ScriptCall) -> Iterator[str]:
        examples = self._spec.examples
        if examples[call.example].inputs:
            yield f"{_names(examples[call.example])} = {numbered('inputs', call.example, len(examples))}()"

    def _prepare(self, call: ScriptCall, run: str) -> Iterator[str]:
        inputs = [each for each in self._spec.examples[call.example].inputs if each.label]
        yield from self._unpack(call)
        if self._switches_mode:
            yield f"set_mode(model, {run}, {call.training})"
        if self._spec.holders:
            tensors = dictionary([(each.label, each.name) for each in inputs], f"**state(model, {run})")
            yield f"wrt = require_grad({tensors}, {list(call.wanted)!r})"
        else:
            wanted = [(i.label, f"{i.name}.requires_grad_()") for i in inputs if i.label in call.wanted]
            yield f"wrt = {dictionary(wanted)}"
        if call.targets != call.wanted:
            yield f"wrt = only(wrt, {list(call.targets)!r})"

    def _spelling(self, call: ScriptCall) -> Spelling:
        example = self._spec.examples[call.example]
        return Spelling(
            inputs=[each for each in example.inputs if each.label],
            derived=example.derived,
            arguments=arguments(example),
            pair=f"{as_tuple(list(example.args))}, {dictionary(example.kwargs.items())}",
            mode=call.mode,
            has_loss=self._spec.has_loss,
            holds_state=bool(self._spec.holders),
            keeps_arguments=self._shows_state or any(step.needs_arguments for step in call.steps),
            places=self._spec.places,
        )

    def call(self, call: ScriptCall, series: ScriptSeries) -> Iterator[str]:
        if not call.is_change:
            yield from self._unpack(call) if series.transform else self._prepare(call, "run")
        for each in call.steps:
            yield from each.source(self._spelling(call))
        if self._shows_state and any(isinstance(step, Forward) for step in call.steps):
            held = ", state(model, run)" if self._spec.holders else ""
            yield f'show_state(seen, named(args, "args"), named(kwargs, "kwargs"){held})'

    def compile(self, series: ScriptSeries) -> Iterator[str]:
        """Compiles in the state of the first call, as a user would."""
        spec, call = self._spec, series.calls[0]
        recipe, example, transform = spec.recipe, spec.examples[call.example], series.transform
        yield from (*recipe.setup, *recipe.optional_setup)
        save = (recipe.save or "") if spec.reloads else ""
        needs_example = recipe.traces or "kwargs" in words(f"{recipe.compile} {save}")
        if needs_example:
            yield from self._unpack(call) if transform else self._prepare(call, "model")
            spelling = self._spelling(call)
            if transform and transform.around:
                yield f"args, kwargs = {as_tuple([each.name for each in spelling.inputs])}, {{}}"
            else:
                yield from (*example.derived, f"args, kwargs = {spelling.pair}")
        elif self._switches_mode:
            yield f"set_mode(model, model, {call.training})"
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
        yield from within(call.mode if needs_example else None, [f"program = {recipe.compile}"])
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
        return numbered("transformed", self._spec.series.index(series), len(self._spec.series))

    def transform(self, series: ScriptSeries) -> Iterable[str]:
        assert series.transform
        return series.transform.source(self._spelling(series.calls[0]))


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
