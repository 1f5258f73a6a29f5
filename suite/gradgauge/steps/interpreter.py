"""Running a call on a copy of the model."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.reach import Reach
from gradgauge.base.objects.threads import on_this_thread
from gradgauge.base.util import devices
from gradgauge.base.util.seeding import seed_everything
from gradgauge.case import Inputs
from gradgauge.case.cloning import Clones, Convert
from gradgauge.case.model_copy import ModelCopy
from gradgauge.case.prepared import PreparedCase, named_sources, state_name
from gradgauge.steps.call import Call
from gradgauge.steps.frame import Cotangents, Frame, Setup
from gradgauge.steps.observation import Item, Observation, ValueKind


@contextmanager
def really_eager() -> Iterator[None]:
    """Keep whatever the case itself scripts or compiles from being optimised.

    TorchScript's switch holds for one thread, so a GPU's backward must not run on another.
    """
    with (
        compat.unoptimised_scripts(),
        torch.compiler.set_stance("force_eager"),
        on_this_thread(compat.stance_for_higher_order_ops()),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


@dataclass(frozen=True)
class Variation:
    """A departure from the plain call.

    Attributes:
        convert: Applied to each argument tensor.
        adjust: Changes the named leaves in place before the call.
        around: Surrounds the forward and the backward.
        draws: Seeds the random generators in place of the call's seed.
    """

    convert: Convert | None = None
    adjust: Callable[[dict[str, Tensor]], None] | None = None
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    draws: int | None = None


PLAIN = Variation()


@dataclass
class Interpreter:
    """A model copy, and the callable that stands for it: its own, or a compiled one.

    Attributes:
        kept_apart: The parameters and buffers that the callable holds in place of the model copy's.
        own_module: The compiled module, where the backend has one.
        cotangents: Those of the current call. Interpreters share them, whatever their arithmetic.
        seed: Sets the random generators at the start of a call.
    """

    prepared: PreparedCase
    model_copy: ModelCopy
    fn: Callable[..., Any]
    context: Callable[[], AbstractContextManager[object]] = really_eager
    kept_apart: Callable[[], dict[str, Tensor]] = dict
    follow_mode: Callable[[], None] = lambda: None
    cotangents: Cotangents = field(default_factory=dict)
    own_module: torch.nn.Module | None = None
    is_reference: bool = True
    seed: Callable[[int], None] = seed_everything

    def state(self) -> dict[str, Tensor]:
        with self.model_copy.installed():
            return self._state(self.model_copy.reach())

    def _state(self, found: Reach, registered_only: bool = False) -> dict[str, Tensor]:
        held = {**found.tensors, **self.kept_apart()}
        arguments = self.prepared.named_tensors(self.prepared.inputs)
        return {
            state_name(name, arguments): tensor
            for name, tensor in held.items()
            if not registered_only or name in found.registered or (tensor.requires_grad and tensor.is_leaf)
        }

    def set_up(self, call: Call, convert: Convert | None = None) -> Setup:
        """Give the installed model copy the call's mode and flags, and copy the arguments."""
        prepared, inputs = self.prepared, call.inputs or self.prepared.inputs
        found = self._in_mode(call.training)
        given = prepared.named_tensors(inputs)
        clones = Clones(given.values(), convert)
        leaves = {**self._state(found), **self.model_copy.hidden, **named_sources(given, clones)}
        targets = {}
        for name, leaf in leaves.items():
            if name in prepared.leaves and leaf.is_leaf:
                wanted = prepared.leaves[name] if call.requires_grad is None else name in call.requires_grad
                leaf.requires_grad_(wanted).grad = None
                if wanted and prepared.is_chosen(name):
                    targets[name] = leaf

        def arguments(moved: dict[str, Tensor] | None = None) -> Inputs:
            stand_ins = {id(leaves[name]): tensor for name, tensor in (moved or {}).items()}
            return prepared.arguments_for(self.model_copy, inputs, clones.deriver(stand_ins))

        return Setup(arguments, prepared.named_tensors, leaves, targets)

    def _in_mode(self, training: bool | None) -> Reach:
        found = self.model_copy.reach()
        modules = {name: module for name, module in found.modules.items() if name in self.prepared.training}
        wanted = {name: self.prepared.training[name] if training is None else training for name in modules}
        if any(module.training != wanted[name] for name, module in modules.items()):
            for name, root in found.roots.items():
                root.train(wanted.get(name, True))
            if training is None:
                for name, module in modules.items():
                    module.training = wanted[name]
            self.follow_mode()
            return self.model_copy.reach()  # a module may merge or drop tensors as it switches
        return found

    def run(self, call: Call, variation: Variation = PLAIN) -> Observation:
        seen = Observation()
        device = self.prepared.device
        with self.model_copy.installed(), ExitStack() as cleanup:
            try:
                setup = self.set_up(call, variation.convert)
                if variation.adjust:
                    with torch.no_grad():
                        variation.adjust(setup.leaves)
                side = self.fn, self.model_copy, self.own_module, self.is_reference
                frame = Frame(*side, setup, call.grad_mode, call.seed, self.cotangents, seen, cleanup)
                self.seed(call.seed if variation.draws is None else variation.draws)
                untouched = devices.generator_state(device)
                with self.context(), variation.around():
                    started = time.perf_counter()
                    for step in call.steps:
                        step.run(frame)
                    devices.synchronize(device)
                    seen.seconds = time.perf_counter() - started
                if (drawn := devices.generator_state(device)) != untouched:
                    seen.generator_state = drawn
                state = self._state(self.model_copy.reach(), registered_only=True)
                for name, tensor in {**state, **frame.given}.items():
                    seen.values[Item(ValueKind.STATE, f"{name} after the call", name)] = tensor.detach()
                for target in setup.targets.values():
                    target.grad = None
            except Exception as error:
                seen.error = error
        return seen
