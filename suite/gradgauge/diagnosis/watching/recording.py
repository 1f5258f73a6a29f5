"""One real call: a copy of all that it starts from, and what it shows."""

import io
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.generators import Generators, host_state
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.base.util.devices import generator_state
from gradgauge.case import Case, Inputs
from gradgauge.case.cloning import is_alike
from gradgauge.case.prepared import PreparedCase, prepare
from gradgauge.case.shared_memory import SHARED_WRITE, SharedMemory, marks
from gradgauge.diagnosis.watching.tap import Flow, Tap, edge_of
from gradgauge.errors import Unfit
from gradgauge.steps.interpreter import Interpreter
from gradgauge.steps.observation import Observation

_PARALLEL = ("torch.distributed.", "torch.nn.parallel.")
_SHARE_BEFORE_A_STEP = 0.02


class Unlucky(Unfit):
    """It says nothing against the next step. A gradient scaler, for one, skips a step that overflows."""


def is_same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return is_alike(first, second) and torch.equal(first, second)


def grads_of(tensors: dict[str, Tensor]) -> dict[str, Tensor | None]:
    return {name: x.grad for name, x in tensors.items() if x.is_leaf and x.requires_grad}


def _copied(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def _position(file: io.IOBase) -> int | None:
    return file.tell() if not file.closed and file.seekable() else None


def _require_room(device: torch.device, tensors: Iterable[Tensor]) -> None:
    """A copy that fits may still leave the step no room. Before the first backward, its needs are unknown."""
    held, copies = torch.cuda.memory_allocated(device), 2 * sum(x.numel() * x.element_size() for x in tensors)
    step = torch.cuda.max_memory_allocated(device) - held
    spare = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - held - step
    if copies > spare * (1 if step > copies / 2 else _SHARE_BEFORE_A_STEP):
        raise Unlucky("a copy of its weights and gradients might leave the step no room on the GPU")


class Recording:
    """Made just before the call. `returned` follows it.

    Attributes:
        prepared: The function and its arguments as they were before the call.
        grads: Each `.grad` before the call, if the call changed a `.grad` or a weight.
        grads_after: Those that the call changed.
        changed: The state and arguments that the call changed, as it left them.
        leaves: By `id`, the names of the user's weights whose gradients are taken.
        live: By `id`, the user's own tensors, which no replay may reach.
        is_stale: The call replaces its buffers before it uses them, so their copies may be out of date.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Inputs, with_grad: bool) -> None:
        self.with_grad = with_grad
        found = prepare(Case(fn, inputs.args, inputs.kwargs))
        reached = found.original.reach()
        for thing in (*reached.modules.values(), *reached.tensors.values()):
            if type(thing).__module__.startswith(_PARALLEL) and "checkpoint" not in type(thing).__module__:
                raise Unfit(
                    f"it holds a {type(thing).__name__}, which eager cannot repeat on one rank. "
                    "Compile the module inside it"
                )
        if found.device.type == "cuda":
            _require_room(found.device, reached.tensors.values())
        self.default_device = torch.get_default_device()
        own_inputs = found.arguments_for(found.original, found.inputs, lambda tensor: tensor)
        # A replay binds the function's variables to copies, which another thread would then train or read.
        original = found.original.twin() if others_run_user_code() else found.original
        self.prepared: PreparedCase = replace(found, original=original.copy(), inputs=own_inputs)
        self._now: Callable[[], dict[str, Tensor]] | None = lambda: {
            **Interpreter(found, found.original, fn).state(),
            **found.named_tensors(inputs),
        }
        held = self._now()
        self.live = {id(tensor): name for name, tensor in held.items() if name in reached.registered}
        self._edges = {name: edge_of(tensor) for name, tensor in held.items()}
        # Overlapping views share a gradient, which has the name of their base.
        bases = {
            name: compat.view_base(held.get(name.removesuffix("._base"), torch.empty(0)))
            for name in found.targets
        }
        targets = {name: held.get(name, bases[name]) for name in found.targets}
        self._targets = {
            name: (edge_of(x), x, compat.count_hooks(x)) for name, x in targets.items() if x is not None
        }
        self.grads = {name: _copied(grad) for name, grad in grads_of(held).items()}
        self.grads_after: dict[str, Tensor | None] = {}
        self.changed: dict[str, Tensor] = {}
        self.is_stale = False
        self.leaves = {
            id(x): name
            for name, x in targets.items()
            if x is not None and x.is_leaf and name not in found.arguments
        }
        files = (x for x in reached.foreign if isinstance(x, io.IOBase) and not x.closed and x.writable())
        self._files = {file: _position(file) for file in files}
        self._shared = SharedMemory(found.case).things
        self._marks = marks(self._shared)
        self.seen, self.flow = Observation(returned=True), Flow()
        self.generators = Generators()  # last, so that another thread has the least time to draw

    def before(self) -> dict[str, Tensor]:
        prepared = self.prepared
        state = Interpreter(prepared, prepared.original, prepared.original.fn).state()
        return {**state, **prepared.named_tensors(prepared.inputs)}

    def returned(self, result: Any, done: Callable[[Flow], None]) -> Tap:
        """Observe the result, and let go of everything that is the user's."""
        assert self._now is not None
        self.seen.generator_state, self.host_state = generator_state(self.prepared.device), host_state()
        if written := [file for file, position in self._files.items() if _position(file) != position]:
            raise Unfit(
                f"it writes to {getattr(written[0], 'name', 'an open file')}, as a replay would again"
            )
        if marks(self._shared) != self._marks:
            raise Unfit(f"it {SHARED_WRITE}")
        results, held, before = self.seen.show(result, "output"), self._now(), self.before()
        self.changed = {
            name: x.detach().clone() for name, x in held.items() if not is_same(x, before.get(name))
        }
        grads = grads_of(held)
        moved = [name for name, grad in self.grads.items() if not is_same(grads.get(name), grad)]
        self.grads_after = {name: _copied(grads.get(name)) for name in moved}
        self.grads = self.grads if moved or self.grads.keys() & self.changed.keys() else {}
        # The loss may also use what the call leaves in a module or an argument.
        results |= {name: x for name, x in held.items() if x.grad_fn and edge_of(x) != self._edges.get(name)}
        hooked = any(x.grad_fn and compat.count_hooks(x) for x in results.values()) or any(
            compat.count_hooks(x) > count for _, x, count in self._targets.values()
        )
        if hooked:  # eager would apply it too, where the recorded gradient has passed it or has yet to
            self.flow.obstacle = "it registers a hook on one of its own arguments, weights or results"
        targets = {edge: name for name, (edge, _, _) in self._targets.items()}
        self._now, self._edges, self._targets, self._shared, self._marks = None, {}, {}, [], []
        return Tap(results, targets, done, self.prepared.device)
