"""The steps that call the function and differentiate its results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradgauge.steps.frame import Frame
from gradgauge.steps.spelling import Spelling, within
from gradgauge.steps.standalone import only


@dataclass(frozen=True)
class Step:
    """One action of a call. Its fields are JSON values, and it both runs and prints itself.

    A field named `outputs` lists results, and one named `wrt` lists leaves; the minifier renames both.
    """

    def run(self, frame: Frame) -> None:
        raise NotImplementedError

    def source(self, spelling: Spelling) -> Iterable[str]:
        raise NotImplementedError


def _only(tensors: str, names: tuple[str, ...] | None) -> str:
    return tensors if names is None else f"only({tensors}, {list(names)!r})"


@dataclass(frozen=True)
class Forward(Step):
    """Call the function, then the case's loss if it has one. `suffix` follows the results' names."""

    to: str = "out"
    suffix: str = ""

    def run(self, frame: Frame) -> None:
        result = frame.evaluate()
        results = frame.show(result, "output", self.suffix)
        if frame.loss:
            with frame.mode():
                results = frame.show(frame.loss(result), "loss", self.suffix)
        frame.protect_strays(results)
        frame.variables[self.to], frame.seen.differentiable = results, list(results)

    def source(self, spelling: Spelling) -> Iterator[str]:
        yield from spelling.derived
        result, suffix = f"run({spelling.arguments})", f", {self.suffix!r}" if self.suffix else ""
        if spelling.keeps_arguments:
            yield f"args, kwargs = {spelling.pair}"
            result = "run(*args, **kwargs)"
        lines = [f'{self.to} = outputs(seen, {result}, "output"{suffix})']
        if spelling.has_loss:
            lines = [
                f"result = {result}",
                f'outputs(seen, result, "output"{suffix})',
                f'{self.to} = outputs(seen, given.loss(result), "loss"{suffix})',
            ]
        yield from within(spelling.mode, lines)


@dataclass(frozen=True)
class Backward(Step):
    """`backward()` under seeded cotangents. Unless it only `accumulates`, it observes each `.grad`."""

    of: str = "out"
    accumulates: bool = False

    def run(self, frame: Frame) -> None:
        if results := frame.variables[self.of]:
            torch.autograd.backward(list(results.values()), frame.cotangents_for(self.of, results))
        if not self.accumulates:
            frame.show_gradients(
                "gradient", {name: target.grad for name, target in frame.setup.targets.items()}
            )

    def source(self, spelling: Spelling) -> Iterator[str]:
        yield f"backward({self.of}, {self.of!r})"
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
        frame.show_gradients(self.what, found)
        frame.variables[self.to] = {name: g for name, g in found.items() if g is not None and g.requires_grad}

    def source(self, spelling: Spelling) -> Iterator[str]:
        options = "".join(f", {name}=True" for name in self._options)
        results, targets = _only(self.of, self.outputs), _only("wrt", self.wrt)
        yield f"{self.to} = grad({results}, {self.of!r}, {targets}{options})"
        yield f"show(seen, {self.what!r}, {self.to})"


@dataclass(frozen=True)
class Transformed(Step):
    """Call a transformed function, and observe the derivatives that it returns."""

    what: str

    def run(self, frame: Frame) -> None:
        frame.show_gradients(self.what, frame.evaluate(flat=True))

    def source(self, spelling: Spelling) -> list[str]:
        return within(spelling.mode, [f"show(seen, {self.what!r}, run({spelling.names}))"])


FORWARD_AND_BACKWARD = (Forward(), Backward())
FORWARD_AND_GRAD = (Forward(), Grad())
