"""A program as an engine runs it: built when first needed, checked once, and kept on disk."""

import contextvars
import copy
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.objects.generators import unshared
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.base.objects.threads import others_run_user_code
from gradgauge.engines import Built, Engine
from gradgauge.engines.base import Decompositions
from gradgauge.engines.symbols import Sizes, at, evaluate
from gradgauge.errors import UsageError, summarise
from gradgauge.joint.autograd import disk, inductor_cache
from gradgauge.joint.autograd.progress import announced
from gradgauge.joint.ir.agreement import Replay
from gradgauge.joint.ir.lines import Refusal, located, refusal
from gradgauge.joint.ir.program import Instruction, Program, find_op
from gradgauge.joint.ir.sizes import is_laid_out, laid_out, mapped
from gradgauge.joint.ir.to_fx import lower

LOCK = threading.RLock()
"""Held while tracing or building: both change state that every thread shares."""

OP_BY_OP = "op_by_op"
"""Among a call's sizes, it says that no build may be assumed to hold for them."""

_REMEMBERED_SIZES = 4096
_CHECKED_SIZES = (1, 2, 3, 4, 16, 64, 256, 1024)  # a build may be wrong for some sizes only


@dataclass
class Stats:
    """What a compiled function has done so far.

    Attributes:
        traces: How often the Python function was traced.
        builds: Graphs that the engine built.
        cache_hits: Graphs that were read from disk instead.
        forward_runs: Runs of a forward graph.
        backward_runs: Runs of a backward graph, of any order.
        in_torch: The ops that the engine left to PyTorch, with how many nodes of each.
        last_retrace: Why the latest trace after the first was needed.
        verified: Calls that the backstop compared with the Python code.
        eager_runs: Calls that ran the Python code in place of a graph, and backward graphs left to eager.
        last_refusal: Why the latest of those did.
        rewrites: How derivatives were computed with less work, with the number of traces that did so.
    """

    traces: int = 0
    builds: int = 0
    cache_hits: int = 0
    forward_runs: int = 0
    backward_runs: int = 0
    in_torch: Counter[str] = field(default_factory=Counter)
    last_retrace: str | None = None
    verified: int = 0
    eager_runs: int = 0
    last_refusal: str | None = None
    rewrites: Counter[str] = field(default_factory=Counter)


class BuildCache:
    """An engine, and what it has built for one function. Equal programs share an executable.

    With `asserts`, graphs repeat eager's checks of their data. Nothing would read those of an exported one.
    """

    def __init__(self, engine: Engine, fullgraph: bool = False, asserts: bool = True) -> None:
        self.engine, self.fullgraph, self.asserts = engine, fullgraph, asserts
        self.stats = Stats()
        # Inductor's settings are context variables, which a GPU's backward thread does not inherit.
        self.context: contextvars.Context | None = None
        self._made: dict[tuple[str, int], Executable] = {}

    @property
    def is_inductor(self) -> bool:
        return self.engine.name == "inductor"

    def decompositions(self) -> Decompositions:
        if self.is_inductor:
            compat.inductor_codecache()
        return self.engine.decompositions()

    def executable(self, program: Program, visible: int) -> "Executable":
        """The first `visible` outputs are the caller's; the rest are saved for a backward."""
        return self._made.setdefault((program.digest, visible), Executable(program, visible, self))


@dataclass(frozen=True)
class Stored:
    """A build on disk. It serves the sizes for which `holds` is true."""

    holds: str
    symbolic: bool
    dumped: bytes


@dataclass
class _Variant:
    built: Built
    holds: str
    symbolic: bool
    to_copy: Sequence[int] = ()


class Executable:
    """Every output is dense, laid out as the program says, and has memory of its own."""

    def __init__(self, program: Program, visible: int, build_cache: BuildCache) -> None:
        self.program = program
        self.visible = visible
        self.build_cache = build_cache
        self.brought: list[Stored] = []
        self.batched: dict[Any, Any] = {}
        self._symbols = list(map(str, program.symbols))
        self._variants: list[_Variant] = []
        self._refusal: Refusal | None = None
        self._is_given_up = False
        self._by_sizes: dict[tuple[int, ...], _Variant] = {}

    @property
    def is_built(self) -> bool:
        return bool(self._variants or self.brought)

    def stored(self) -> list[Stored]:
        made = [Stored(v.holds, v.symbolic, v.built.dump()) for v in self._variants if v.built.dump]
        return list(dict.fromkeys([*made, *self.brought]))

    def __call__(self, inputs: list[Tensor], sizes: Sizes) -> list[Tensor]:
        """Empties `inputs`. Call it with gradients off."""
        key = tuple(map(sizes.__getitem__, self._symbols))
        variant = self._by_sizes.get(key)
        if variant is None and (OP_BY_OP in sizes or self._is_given_up):
            return self._run_op_by_op(inputs, sizes)
        if variant is None and (variant := self._find(key, sizes)) is None:
            try:
                return self._run_and_check(inputs, key, sizes)
            except Refusal as why:
                if self.build_cache.fullgraph or compat.backward_pass() < 0:
                    raise
                self._give_up(why)
            return self._run_op_by_op(inputs, sizes)
        if key and variant.symbolic:
            inputs[:0] = key  # type: ignore[assignment]
        with compat.below_autograd():
            if compat.autocast_active():
                with compat.no_autocast():
                    return self._mended(variant, variant.built.run(inputs))
            made = variant.built.run(inputs)
            return self._mended(variant, made) if variant.to_copy else list(made)

    def _run_and_check(self, inputs: list[Tensor], key: tuple[int, ...], sizes: Sizes) -> list[Tensor]:
        # Another thread may step the weights between the engine's run and its check.
        own = torch.clone if others_run_user_code() else lambda tensor: tensor
        with LOCK, compat.isolated(), unshared(), torch.no_grad(), compat.no_autocast():
            given = [own(tensor.detach()) for tensor in inputs]
            context = self.build_cache.context or contextvars.copy_context()
            outputs = context.copy().run(self._first_run, given, key, sizes)
        return [y.clone() for y in outputs] if torch.is_inference_mode_enabled() else outputs

    def _give_up(self, why: Refusal) -> None:
        """In a backward it is too late to run the function in eager, so the program's own ops are run."""
        self._is_given_up, self._variants, self._by_sizes, self.brought = True, [], {}, []
        stats = self.build_cache.stats
        stats.eager_runs += 1
        stats.last_refusal = f"{why.cause}{located(why.line)}"
        message = f"gradgauge runs this backward in eager, because {stats.last_refusal}. {why.remedy}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _mended(self, variant: _Variant, made: Sequence[Tensor]) -> list[Tensor]:
        outputs = list(made)
        for place in variant.to_copy:
            outputs[place] = laid_out(outputs[place], self.program.orders[place]).detach()
        return outputs

    def _find(self, key: tuple[int, ...], sizes: Sizes) -> _Variant | None:
        """None if there is no build for these sizes, or its results for them are to be checked."""
        if len(self._by_sizes) + 1 in _CHECKED_SIZES:
            return None
        return self._remembered(key, self._built_for(sizes))

    def _built_for(self, sizes: Sizes) -> _Variant | None:
        return next((variant for variant in self._variants if evaluate(variant.holds, sizes)), None)

    def _remembered(self, key: tuple[int, ...], variant: _Variant | None) -> _Variant | None:
        if variant and len(self._by_sizes) < _REMEMBERED_SIZES:
            self._by_sizes[key] = variant
        return variant

    def _run_op_by_op(self, inputs: list[Tensor], sizes: Sizes) -> list[Tensor]:
        """Builds assume that no symbolic size is 0 or 1. A saved model meets such sizes op by op."""

        def checked(step: Instruction, number: int, result: Tensor) -> Tensor:
            traced = mapped(partial(at, sizes), step.shapes[step.results.index(number)])
            if traced != list(result.shape):
                raise UsageError(
                    f"The saved model has no graph for this call: {step.op}{located(step.line)} treats a "
                    "size of 0 or 1 in another way. Make such a call before saving."
                )
            return result

        with torch.no_grad(), compat.no_autocast():
            return list(map(laid_out, self.program.run(inputs, sizes, checked), self.program.orders))

    def _first_run(self, inputs: list[Tensor], key: tuple[int, ...], sizes: Sizes) -> list[Tensor]:
        if variant := self._built_for(sizes):
            outputs = self._mended(variant, self._run_once(variant, inputs, key))
            self._check(inputs, sizes, outputs)
        elif self._refusal:
            raise copy.copy(self._refusal)
        else:
            try:
                with inductor_cache.repairing() if self.build_cache.is_inductor else nullcontext():
                    variant, outputs = self._new_variant(inputs, key, sizes)
            except Refusal as error:
                self._refusal = copy.copy(error)
                raise
        self._remembered(key, variant)
        return outputs

    def _run_once(self, variant: _Variant, inputs: list[Tensor], key: tuple[int, ...]) -> Sequence[Tensor]:
        with compat.below_autograd():
            return variant.built.run([*(key if variant.symbolic else ()), *inputs])

    def _new_variant(
        self, inputs: list[Tensor], key: tuple[int, ...], sizes: Sizes
    ) -> tuple[_Variant, list[Tensor]]:
        engine, stats = self.build_cache.engine, self.build_cache.stats
        for device in {tensor.device for tensor in inputs} or {torch.get_default_device()}:
            if (device.type != "cpu" or not any(x.is_cuda for x in inputs)) and (
                why := engine.unavailable(device)
            ):
                raise UsageError(why)
        disk_key = ("build", self.program.digest, engine.identity())
        on_disk: list[Stored] = disk.read(*disk_key) or []
        stored = next((entry for entry in (*self.brought, *on_disk) if evaluate(entry.holds, sizes)), None)
        if stored:
            variant = _Variant(engine.load(stored.dumped), stored.holds, stored.symbolic)
        else:
            variant = self._build(inputs, key, sizes)
        made = self._run_once(variant, inputs, key)
        variant.to_copy = self._misfits(inputs, made)
        outputs = self._mended(variant, made)
        if variant.symbolic or not stored:
            self._check(inputs, sizes, outputs)
        if variant.built.dump and not stored:
            entry = Stored(variant.holds, variant.symbolic, variant.built.dump())
            disk.write(*disk_key, entry=[*on_disk, entry])
        stats.cache_hits += bool(stored)
        stats.builds += not stored
        stats.in_torch.update(variant.built.in_torch)
        self._variants.append(variant)
        return variant, outputs

    def _build(self, inputs: list[Tensor], key: tuple[int, ...], sizes: Sizes) -> _Variant:
        """Sizes that the engine cannot keep symbolic are fixed."""
        engine = self.build_cache.engine
        for symbolic in (True, False) if key and engine.symbolic else (False,):
            try:
                lowered = lower(self.program, sizes, symbolic)
                with announced(f"building a graph of {len(self.program.steps)} ops with {engine.name}"):
                    built = engine.build(lowered.graph, [*(key if symbolic else ()), *inputs])
            except UsageError:
                raise
            except Exception as error:
                failure = error
                continue
            fixed = " and ".join(f"{symbol} == {sizes[symbol]}" for symbol in self._symbols) or "True"
            return _Variant(built, lowered.assumptions() if symbolic else fixed, symbolic)
        cause = f"the {engine.name} engine could not build its graph ({summarise(failure).rstrip('.')})"
        raise refusal(cause, "Choose another engine") from failure

    def _misfits(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[int]:
        """The outputs that share memory or have another layout. Both repeat on every run."""
        taken, misfits = {tensor.untyped_storage().data_ptr() for tensor in inputs}, []
        for place, (tensor, order) in enumerate(zip(outputs, self.program.orders, strict=True)):
            memory = tensor.untyped_storage().data_ptr()
            if memory in taken or not is_laid_out(tensor, order):
                misfits.append(place)
            taken.add(memory)
        return misfits

    def _check(self, inputs: list[Tensor], sizes: Sizes, outputs: list[Tensor]) -> None:
        replay = Replay(self.program, inputs, sizes, dict(zip(self.program.outputs, outputs, strict=True)))
        steps = {number: step for step in self.program.steps for number in step.results}
        checked: list[Tensor | None] = list(outputs[: self.visible])
        # Rounding flips a saved mask, and a kernel may leave part of what it saves unwritten.
        for number, saved in list(zip(self.program.outputs, outputs, strict=True))[self.visible :]:
            is_fused = number in steps and torch.Tag.pointwise in find_op(steps[number].op).tags
            checked.append(saved if is_fused and is_inexact(saved) else None)
        if found := replay.engine_mismatch(self.build_cache.engine, checked):
            line = step.line if (step := steps.get(self.program.outputs[found[0]])) else None
            cause = f"a result of the {self.build_cache.engine.name} engine differs from eager's ({found[1]})"
            raise refusal(cause, "Choose another engine", line)
