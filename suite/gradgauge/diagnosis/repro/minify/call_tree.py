"""Which modules a case calls, and from where. This runs in a worker."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from gradgauge.base import compat
from gradgauge.base.objects.reach import reach
from gradgauge.diagnosis.repro.minify.recorder import calling_line
from gradgauge.runner.specs import CaseSpec
from gradgauge.steps.interpreter import really_eager


@dataclass
class ModuleCall:
    """A module's first call.

    Attributes:
        root: The object walk's name for the outermost module around it. That of the case itself is empty.
        name: Its name in that module's `named_modules()`.
        ops: The torch functions that it called, its children's included.
    """

    root: str = ""
    name: str = ""
    kind: str = ""
    line: str = ""
    ops: list[str] = field(default_factory=list)
    children: list["ModuleCall"] = field(default_factory=list)

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.root, self.name)))

    def descendants(self) -> list["ModuleCall"]:
        return [each for child in self.children for each in (child, *child.descendants())]


class _Listener(TorchFunctionMode):
    def __init__(self, waiting: dict[int, ModuleCall]) -> None:
        super().__init__()
        self.waiting = waiting
        self.running: list[tuple[nn.Module | None, ModuleCall]] = [(None, ModuleCall())]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for _, call in self.running:
            call.ops.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))

    def enter(self, module: nn.Module, _: Any) -> None:
        # A transform's tensors mean nothing outside it, and under no_grad there is no gradient to get wrong.
        is_usable = torch.is_grad_enabled() and not compat.transforms_active()
        if (call := self.waiting.pop(id(module), None)) and is_usable:
            call.line = calling_line(sys._getframe())
            self.running[-1][1].children.append(call)
            self.running.append((module, call))

    def leave(self, module: nn.Module, *_: Any) -> None:
        if self.running[-1][0] is module:
            self.running.pop()


def call_tree(spec: CaseSpec) -> ModuleCall:
    """The root stands for the case's callable, and has a `kind` only if that is a module."""
    case = spec.prepare().case
    listener = _Listener(
        {
            id(module): ModuleCall(root, name, type(module).__name__)
            for root, outermost in reversed(reach(case.fn).roots.items())
            for name, module in outermost.named_modules()
            if module is not case.fn and not isinstance(module, compat.ScriptModule)
        }
    )
    tree = listener.running[0][1]
    tree.kind = type(case.fn).__name__ if isinstance(case.fn, nn.Module) else ""
    with (
        register_module_forward_pre_hook(listener.enter),
        register_module_forward_hook(listener.leave, always_call=True),
        really_eager(),
        listener,
    ):
        case.fn(*case.args, **case.kwargs)
    return tree
