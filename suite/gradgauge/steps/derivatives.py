"""The steps that call the function and differentiate its results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradgauge.base.objects import pytree
from gradgauge.base.objects.graph import is_reentrant_checkpoint, nodes_under
from gradgauge.case import Inputs
from gradgauge.errors import Unfit
from gradgauge.steps.frame import Frame
from gradgauge.steps.spelling import Spelling, within
from gradgauge.steps.standalone import changed_tensor, only


@dataclass(frozen=True)
class Step:
    """One action of a call. Its fields are JSON values, and it both runs and prints itself.

    A field named `outputs` lists results, and one named `wrt` lists leaves; the minifier renames both.
    """

    def run(self, frame: Frame) -> None:
        raise NotImplementedError

    def source(self, spelling: Spelling) -> Iterable[str]:
        raise NotImplementedError

    @property
    def needs_arguments(self) -> bool:
        """Whether its source reads the `args` and `kwargs` of a forward, or its whole result."""
        return False


def _only(tensors: str, names: tuple[str, ...] | None) -> str:
    return tensors if names is None else f"only({tensors}, {list(names)!r})"


def _changed(change: str | None, one_sided: bool) -> str:
    return f"changed_tensor(x, {change!r}{', IS_REFERENCE' * one_sided})"


@dataclass(frozen=True)
class Forward(Step):
    """Call the function, then the case's loss if it has one.

    Attributes:
        suffix: Follows the results' names.
        change: What `changed_tensor` does to each argument.
        one_sided: The reference gets the same values in dense memory, or without a change, `Case.reference`.
        also: Further results, which the function leaves in its arguments or modules.
    """

    to: str = "out"
    suffix: str = ""
    change: str | None = None
    one_sided: bool = False
    also: tuple[str, ...] = ()

    @property
    def needs_arguments(self) -> bool:
        return bool(self.change or self.also)

    @property
    def asks_plain_function(self) -> bool:
        return self.one_sided and not self.change

    def run(self, frame: Frame) -> None:
        inputs, differs = frame.setup.arguments(), self.one_sided and frame.is_reference
        if self.change:
            inputs = pytree.map_tensors(partial(changed_tensor, change=self.change, dense=differs), inputs)
        frame.pass_in(inputs)
        plain = frame.model_copy.reference if differs and self.asks_plain_function else None
        result = frame.results[self.to] = frame.evaluate(plain or frame.fn, inputs)
        results = frame.show(result, "output", self.suffix)
        if loss := frame.model_copy.loss:
            with frame.mode():
                results = frame.show(loss(result), "loss", self.suffix)
        held = frame.held() if self.also else {}
        if frame.own_module is not None and self.also and not _shares_attributes(frame):
            raise Unfit("results that are written into an argument or a module do not leave this backend")
        for name in self.also:
            results |= frame.show(held.get(name), name, self.suffix)
        frame.protect_strays(results)
        frame.variables[self.to], frame.seen.differentiable = results, list(results)

    def source(self, spelling: Spelling) -> Iterator[str]:
        yield from spelling.derived
        run = "(given.reference if IS_REFERENCE else run)" if self.asks_plain_function else "run"
        result, suffix = f"{run}({spelling.arguments})", f", {self.suffix!r}" if self.suffix else ""
        if spelling.keeps_arguments:
            yield f"args, kwargs = {spelling.pair}"
            result = f"{run}(*args, **kwargs)"
        if self.change:
            changed = f"({_changed(self.change, self.one_sided)} for x in tensors_in((args, kwargs)))"
            yield f"args, kwargs = refilled((args, kwargs), {changed})"
        lines = []
        if spelling.keeps_arguments or spelling.has_loss:
            lines, result = [f"{self.to}_result = {result}"], f"{self.to}_result"
        lines.append(f'{self.to} = outputs(seen, {result}, "output"{suffix})')
        if spelling.has_loss:
            lines.append(f'{self.to} = outputs(seen, given.loss({result}), "loss"{suffix})')
        yield from within(spelling.mode, lines)
        for name in self.also:
            tensor = f"written(model, args, kwargs).get({name!r})"
            yield f"{self.to}.update(outputs(seen, {tensor}, {name!r}{suffix}))"


def _shares_attributes(frame: Frame) -> bool:
    """A trace or a scripted module has objects of its own, and gets copies of a dict or a list."""
    own = set(frame.own_module.modules()) if frame.own_module is not None else set()
    return any(module in own for module in frame.modules.values())


class NoteWrites(Step):
    """A forward that notes the tensors which it leaves in its arguments or modules, unreturned."""

    def run(self, frame: Frame) -> None:
        frame.pass_in(frame.setup.arguments())
        before = [(tensor, tensor.grad_fn) for tensor in frame.held().values()]
        returned = pytree.tensors(frame.evaluate(frame.fn, frame.inputs))
        old = {(id(tensor), node) for tensor, node in before} | {(id(y), y.grad_fn) for y in returned}
        frame.seen.written = [name for name, x in frame.held().items() if (id(x), x.grad_fn) not in old]


@dataclass(frozen=True)
class Backward(Step):
    """`backward()` under seeded cotangents. Unless it only `accumulates`, it observes each `.grad`.

    `change` and `one_sided` do to the cotangents what those of `Forward` do to the arguments.
    """

    of: str = "out"
    accumulates: bool = False
    change: str | None = None
    one_sided: bool = False

    def run(self, frame: Frame) -> None:
        if results := frame.variables[self.of]:
            cotangents = frame.cotangents_for(self.of, results)
            if self.change:
                dense = self.one_sided and frame.is_reference
                cotangents = [changed_tensor(each, self.change, dense) for each in cotangents]
            torch.autograd.backward(list(results.values()), cotangents)
        if not self.accumulates:
            frame.show_gradients(
                "gradient", {name: target.grad for name, target in frame.setup.targets.items()}
            )

    def source(self, spelling: Spelling) -> Iterator[str]:
        change = f", lambda x: {_changed(self.change, self.one_sided)}" if self.change else ""
        yield f"backward({self.of}, {self.of!r}{change})"
        if not self.accumulates:
            yield 'show(seen, "gradient", {name: leaf.grad for name, leaf in wrt.items()})'


@dataclass(frozen=True)
class Grad(Step):
    """`autograd.grad` under seeded cotangents, of all outputs and for all targets unless some are named."""

    of: str = "out"
    to: str = "found"
    outputs: tuple[str, ...] | None = None
    wrt: tuple[str, ...] | None = None
    create_graph: bool = False
    retain_graph: bool = False
    what: str = "gradient"

    @property
    def _options(self) -> dict[str, Any]:
        return {name: True for name in ("create_graph", "retain_graph") if getattr(self, name)}

    def run(self, frame: Frame) -> None:
        results, targets = only(frame.variables[self.of], self.outputs), only(frame.setup.targets, self.wrt)
        found = dict.fromkeys(targets)
        if results and targets:
            cotangents = frame.cotangents_for(self.of, results)
            gradients = torch.autograd.grad(
                list(results.values()), list(targets.values()), cotangents, allow_unused=True, **self._options
            )
            found.update(zip(targets, gradients, strict=True))
            misses = frame.is_reference and any(gradient is None for gradient in gradients)
            if misses and any(map(is_reentrant_checkpoint, nodes_under(results.values()))):
                raise Unfit("autograd.grad does not see into a reentrant checkpoint")
        frame.show_gradients(self.what, found)
        frame.variables[self.to] = {name: g for name, g in found.items() if g is not None and g.requires_grad}

    def source(self, spelling: Spelling) -> Iterator[str]:
        options = "".join(f", {name}=True" for name in self._options)
        results, targets = _only(self.of, self.outputs), _only("wrt", self.wrt)
        yield f"{self.to} = grad({results}, {self.of!r}, {targets}{options})"
        yield f"show(seen, {self.what!r}, {self.to})"


@dataclass(frozen=True)
class GradInResult(Step):
    """`autograd.grad` of the other results, for this one."""

    result: str

    def run(self, frame: Frame) -> None:
        others = dict(frame.variables["out"])
        target, cotangents = others.pop(self.result), frame.cotangents_for("out", others)
        (gradient,) = torch.autograd.grad(list(others.values()), target, cotangents, allow_unused=True)
        if gradient is None:  # without `allow_unused`, which a caller has no cause to pass, this is loud
            raise Unfit(f"autograd.grad for {self.result} raises, since no other result is derived from it")
        frame.show_gradients("gradient", {self.result: gradient}, of_leaves=False)

    def source(self, spelling: Spelling) -> Iterator[str]:
        yield f"wrt = {{{self.result!r}: out.pop({self.result!r})}}"
        yield 'show(seen, "gradient", grad(out, "out", wrt))'


@dataclass(frozen=True)
class Reread(Step):
    """Observe the result of the first forward once more."""

    suffix: str
    needs_arguments = True

    def run(self, frame: Frame) -> None:
        frame.show(frame.results["out"], "output", self.suffix)

    def source(self, spelling: Spelling) -> list[str]:
        return [f'outputs(seen, out_result, "output", {self.suffix!r})']


@dataclass(frozen=True)
class Transformed(Step):
    """Call a transformed function, and observe the derivatives that it returns: for leaves, or of results."""

    what: str
    of_leaves: bool = True

    def run(self, frame: Frame) -> None:
        frame.pass_in(frame.setup.arguments())
        found = frame.evaluate(frame.fn, Inputs(tuple(frame.given.values())))
        frame.show_gradients(self.what, found, self.of_leaves)

    def source(self, spelling: Spelling) -> list[str]:
        return within(spelling.mode, [f"show(seen, {self.what!r}, run({spelling.names}))"])


FORWARD_AND_BACKWARD = (Forward(), Backward())
FORWARD_AND_GRAD = (Forward(), Grad())
# As in a loss `f(a) + f(b)`: the second forward must not disturb what the first has saved.
SECOND_FORWARD = Forward("again", " of the second forward", "shrunk")
TWO_FORWARDS = (Forward(), SECOND_FORWARD, Backward(accumulates=True), Backward("again"))
