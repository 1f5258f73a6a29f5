"""Recording a spec's forward as a straight line of torch calls. This runs in a worker.

Unlike a tracer's graph, the line keeps `no_grad`, autocast, hooks and custom Functions, calls the
same functions as the user did, and so can be given to any backend.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradgauge.base.objects.graph import leaves_under
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.live import Live
from gradgauge.diagnosis.repro.emit.spec import ReproSpec
from gradgauge.diagnosis.repro.minify.op_list import SLOT, Op, OpList, OpValue
from gradgauge.diagnosis.repro.source.literals import Unwritable, literal
from gradgauge.diagnosis.repro.source.spelling import public_name, short_name, spelt
from gradgauge.errors import is_user_file

_MOST_ELEMENTS = 1 << 25
_NO_MODELS = {"torch", "gradgauge", "__main__", *sys.stdlib_module_names}
_STATEMENTS = ("setitem", "register_hook", "backward", "retain_grad")


class _Recorder(TorchFunctionMode):
    """An op that cannot be written has no text, and any spec that keeps it is refused."""

    def __init__(self, module: ModuleType, origins: Sequence[str], labels: Mapping[int, str]) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.values: list[OpValue] = []
        self.is_paused = False
        self._module, self._origins, self._labels = module, origins, labels
        self._known: dict[int, tuple[int, Tensor]] = {}
        self._elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        return self.note(public_name(func), func, args, kwargs or {})

    def note(self, name: str, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.is_paused = True
        try:
            operands: list[int] = []
            try:
                text = spelt(
                    name, args, kwargs, lambda part: literal(part, lambda x: self._write(x, operands))
                )
            except Unwritable:
                text = None
            result = run(*args, **kwargs)
            if any(result is arg for arg in args) and _is_alias(name, result):
                result = result.view_as(result)  # or later ops would not tell it from the operand
            parts = result if isinstance(result, tuple | list) else [result]
            is_statement = short_name(name) in _STATEMENTS or name.endswith("__set__")
            if is_statement or any(isinstance(part, Tensor) for part in parts):
                lineage = frozenset().union(*(self.values[operand].lineage for operand in operands))
                made = tuple(self._add(p, lineage) if isinstance(p, Tensor) else None for p in parts)
                op = Op(
                    short_name(name), text, tuple(operands), made, parts is result, _context(), self._origin()
                )
                self.ops.append(op)
            return result
        finally:
            self.is_paused = False

    def _write(self, thing: Any, operands: list[int]) -> str:
        if isinstance(thing, Tensor):
            operands.append(self.number(thing))
            return SLOT
        if vars(self._module).get(name := getattr(thing, "__name__", "")) is thing:
            return name
        raise Unwritable(name)

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._known:
            self._add(tensor, self._lineage(tensor), self._labels.get(id(tensor)))
        return self._known[id(tensor)][0]

    def _add(self, tensor: Tensor, lineage: frozenset[str], label: str | None = None) -> int:
        self._elements += tensor.numel()
        if self._elements > _MOST_ELEMENTS:
            raise MemoryError("the intermediate values are too large to keep")
        data = tensor.detach().to("cpu", copy=True)
        self.values.append(
            OpValue((data,), str(tensor.device), tensor.requires_grad, tensor.is_leaf, lineage, label)
        )
        self._known[id(tensor)] = len(self.values) - 1, tensor
        return len(self.values) - 1

    def _lineage(self, tensor: Tensor) -> frozenset[str]:
        return frozenset(
            self._labels[key] for key in (id(tensor), *leaves_under([tensor])) if key in self._labels
        )

    def _origin(self) -> str:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != self._module.__file__:
            frame = frame.f_back
        return self._origins[frame.f_lineno - 1] if frame else calling_line(sys._getframe())


def _is_alias(name: str, result: Any) -> bool:
    """For an op that gave back its operand, as idle dropout does, whether it left that unchanged."""
    return isinstance(result, Tensor) and result.layout is torch.strided and not name.endswith("_")


def calling_line(frame: Any) -> str:
    """The innermost line of a model's own code, be it the user's or a library's."""
    while frame and not is_user_file(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _NO_MODELS:
            break
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""


def _context() -> str:
    contexts = [] if torch.is_grad_enabled() else ["torch.no_grad()"]
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            contexts.append(f"torch.autocast({device!r}, dtype={torch.get_autocast_dtype(device)})")
    return ", ".join(contexts)


def _keep_functions_whole(active: list[_Recorder]) -> None:
    """`apply` passes no mode by. The worker ends with its job, so the patch is never undone."""
    unbound = vars(torch.autograd.Function)["apply"]

    def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
        plain = unbound.__get__(None, kind)
        is_top_level = vars(sys.modules[kind.__module__]).get(kind.__name__) is kind
        if active and not active[0].is_paused and kind.__module__ == script.MODULE and is_top_level:
            return active[0].note(f"{kind.__name__}.apply", plain, args, kwargs)
        return plain(*args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment, method-assign]


def record(spec: ReproSpec) -> list[OpList]:
    """One program for each example."""
    active: list[_Recorder] = []
    _keep_functions_whole(active)
    written = script.write(spec, also=Live.HELPERS)
    transform = spec.series[0].transform
    wanted = {name for call in spec.calls for name in call.wanted}.union(transform.wrt if transform else ())
    programs = []
    with written.imported() as module, torch.compiler.set_stance("force_eager"):
        for index in range(len(spec.examples)):
            live = Live(spec, module)
            args, kwargs, leaves = live.arguments(index, wanted)
            recorder = _Recorder(module, written.origins, {id(leaf): label for label, leaf in leaves.items()})
            active[:] = [recorder]
            with recorder:
                result = live.model(*args, **kwargs)
            active.clear()
            named = module.named(result, "output").items()
            outputs = {name: recorder.number(leaf) for name, leaf in named if isinstance(leaf, Tensor)}
            programs.append(OpList(tuple(recorder.ops), tuple(recorder.values), outputs))
    return programs
