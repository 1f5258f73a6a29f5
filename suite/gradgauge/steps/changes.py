"""The steps that change a model, or write into a call's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradgauge.base.objects import pytree
from gradgauge.errors import Unfit, summarise
from gradgauge.steps.derivatives import Step
from gradgauge.steps.frame import Frame
from gradgauge.steps.spelling import Spelling
from gradgauge.steps.standalone import changes, only

_MODULES = "submodules(model), own_module(run)"


@dataclass(frozen=True)
class MoveValues(Step):
    """Give these parameters and buffers other values, in place. A write through `.data` bumps no version."""

    names: tuple[str, ...]
    turn: int = 0
    through_data: bool = False

    def run(self, frame: Frame) -> None:
        changes.move_values(only(frame.setup.leaves, self.names), self.turn, self.through_data)

    def source(self, spelling: Spelling) -> list[str]:
        more = f", {self.turn}{', through_data=True' * self.through_data}"
        return [f"move_values(only(state(model, run), {list(self.names)!r}){more})"]


@dataclass(frozen=True)
class SetNumber(Step):
    """Assign to a Python number that the function reads from an attribute, a closure or a global."""

    name: str
    value: float

    def run(self, frame: Frame) -> None:
        found = frame.model_copy.reach()
        found.numbers[self.name].set(self.value)
        changes.share_attribute(found.modules, frame.own_module, self.name)

    def source(self, spelling: Spelling) -> Iterator[str]:
        if self.name in spelling.places:
            yield f"{spelling.places[self.name]} = {self.value!r}"
            yield f"share_attribute({_MODULES}, {self.name!r})"


@dataclass(frozen=True)
class Replace(Step):
    """Put a new parameter or submodule in the place of `member`."""

    owner: str
    member: str

    def run(self, frame: Frame) -> None:
        changes.replace_member(changes.live_module(frame.modules, frame.own_module, self.owner), self.member)

    def source(self, spelling: Spelling) -> list[str]:
        return [f"replace_member(live_module({_MODULES}, {self.owner!r}), {self.member!r})"]


@dataclass(frozen=True)
class OptimiserStep(Step):
    """With `decays_all`, it makes no difference whether a gradient is None or zeros."""

    wrt: tuple[str, ...]
    decays_all: bool

    def run(self, frame: Frame) -> None:
        parameters = only(frame.setup.targets, self.wrt)
        frame.seen.stepped = {name for name, x in parameters.items() if x.grad is not None or self.decays_all}
        changes.descend(parameters, self.decays_all)

    def source(self, spelling: Spelling) -> list[str]:
        return [f"descend(only(wrt, {list(self.wrt)!r}), decays_all={self.decays_all})"]


@dataclass(frozen=True)
class Hook(Step):
    """Hook a submodule, as `changes.add_hook` does; or with the kind `leaf` or `result`, a tensor."""

    kind: str
    name: str

    def run(self, frame: Frame) -> None:
        if self.kind in ("leaf", "result"):
            tensors = frame.setup.targets if self.kind == "leaf" else frame.variables["out"]
            handle = tensors[self.name].register_hook(changes.halved)
        else:
            try:
                module = changes.live_module(frame.modules, frame.own_module, self.name)
                handle = changes.add_hook(module, self.kind)
            except (AttributeError, RuntimeError) as error:
                raise Unfit(f"the compiled module takes no hooks ({summarise(error)})") from None
        frame.handles.append(handle)
        frame.cleanup.callback(handle.remove)

    def source(self, spelling: Spelling) -> list[str]:
        if self.kind in ("leaf", "result"):
            return [
                f"handle = {'wrt' if self.kind == 'leaf' else 'out'}[{self.name!r}].register_hook(halved)"
            ]
        return [f"handle = add_hook(live_module({_MODULES}, {self.name!r}), {self.kind!r})"]


@dataclass(frozen=True)
class Unhook(Step):
    def run(self, frame: Frame) -> None:
        frame.handles.pop().remove()

    def source(self, spelling: Spelling) -> list[str]:
        return ["handle.remove()"]


@dataclass(frozen=True)
class Overwrite(Step):
    """Scale a tensor in place: the one at this `place` among the forward's arguments, or among its results.

    A `misuse` is a write that eager refuses, so the reference leaves it out. The backend must refuse it too,
    or give the same gradient as without it. The backward then starts from copies of the results that were
    made before the write, as a loss is, since a view that is written to gets a new history without its hooks.
    """

    place: int
    in_result: bool
    factor: float
    misuse: bool = False
    needs_arguments = True

    def run(self, frame: Frame) -> None:
        if self.misuse:
            frame.variables["out"] = {name: y.clone() for name, y in frame.variables["out"].items()}
        if not (self.misuse and frame.is_reference):
            tensors = pytree.tensors(frame.results["out"] if self.in_result else frame.inputs)
            changes.overwrite(tensors[self.place], self.factor)

    def source(self, spelling: Spelling) -> list[str]:
        tensors = "tensors_in(out_result)" if self.in_result else "tensors_in((args, kwargs))"
        line = f"overwrite({tensors}[{self.place}], {self.factor})"
        copies = "out = {name: y.clone() for name, y in out.items()}"
        return (
            [copies, "if not IS_REFERENCE:  # eager refuses this", f"    {line}"] if self.misuse else [line]
        )
