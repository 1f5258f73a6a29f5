"""Changes to how a model is compiled that may get round a fault, each as the code that makes it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from gradgauge.backends.base import Backend, Compiled
from gradgauge.backends.dynamo import NO_GRAPH_CACHES
from gradgauge.base.objects.reach import reach
from gradgauge.diagnosis.repro.minify.call_tree import ModuleCall
from gradgauge.probes import PROBES
from gradgauge.runner import jobs
from gradgauge.runner.specs import BackendSpec

# Each with the probes whose faults it can touch.
_DYNAMO_SETTINGS = {
    "torch._dynamo.config.specialize_float = True": ("state", "reshape"),
    "torch._dynamo.config.skip_nnmodule_hook_guards = False": ("hooks",),
    "torch._dynamo.config.trace_autograd_ops = True": tuple(PROBES),
    'torch._functorch.config.backward_pass_autocast = "off"': ("autocast",),
}
_INDUCTOR_SETTINGS = (
    "\n".join(NO_GRAPH_CACHES),
    "torch._inductor.config.pattern_matcher = False",
    "torch._inductor.config.layout_optimization = False",
)
_CLONE = """\
def cloned(tree):
    clone = lambda x: x.clone(memory_format=torch.contiguous_format)
    return torch.utils._pytree.tree_map_only(torch.Tensor, clone, tree)

def run(*args, **kwargs):  # call this in place of {0}
    return """
_CLONES = {
    "a clone of each argument": _CLONE + "{0}(*cloned(args), **cloned(kwargs))",
    "a clone of each result": _CLONE + "cloned({0}(*args, **kwargs))",
}
_PROBES_OF_MEMORY = ("first_order", "layout", "aliasing", "training")
_UNCOMPILED = """\
for name in {names!r}:
    part = {root}.get_submodule(name)
    part.forward = torch.compiler.disable(type(part).forward).__get__(part)"""
# A backend is offered others that take about as long to compile.
_WITHOUT_CODE_GENERATION = ("aot_eager", "joint_eager")
_WITH_CODE_GENERATION = ("inductor", "joint_inductor", "aot_eager")


@dataclass(frozen=True)
class Remedy:
    """`before` and `after` are statements around the line that compiles. They call its subject `subject`."""

    title: str
    backend: BackendSpec
    subject: str
    before: str = ""
    after: str = ""

    @property
    def as_backend(self) -> BackendSpec:
        return BackendSpec(self.backend.name, own=self._amended)

    def code(self) -> str:
        compiling = (re.sub(r"\bmodel\b", self.subject, line) for line in jobs.usage(self.backend))
        return "\n".join(filter(None, (self.before, *compiling, self.after and f"\n{self.after}")))

    def _amended(self) -> Backend:
        """It runs the very statements that are printed, so what is judged is what the user would paste."""
        backend, remedy = self.backend.build(), self

        class Amended(type(backend)):  # type: ignore[misc]
            def compile(self, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Compiled:
                scope = {**reach(fn).roots, remedy.subject: fn, "torch": torch}
                exec(remedy.before, scope)
                compiled = super().compile(fn, args, kwargs)
                scope[remedy.subject] = scope["run"] = compiled.fn
                exec(remedy.after, scope)
                compiled.fn = scope["run"]
                return compiled

        backend.__class__ = Amended
        return backend


def _is_dynamo(backend: BackendSpec) -> bool:
    return backend.build().traces_with_dynamo


def _subject(tree: ModuleCall) -> str:
    return "model" if tree.kind else "fn"


def leaving_uncompiled(backend: BackendSpec, descent: Sequence[ModuleCall]) -> Iterator[Remedy]:
    """Ever more of the model: the innermost faulty module, all of its class, and so on outwards."""
    tree, *parts = descent
    for part in reversed(parts) if _is_dynamo(backend) else ():
        alike = [x.name for x in tree.descendants() if (x.root, x.kind) == (part.root, part.kind)]
        for names in [[part.name], alike][: 1 + (len(alike) > 1)]:
            title = f"leave {f'every {part.kind}' if names[1:] else part.path} uncompiled"
            code = _UNCOMPILED.format(
                names=names, root=part.root or (_subject(tree) if tree.kind else "fn.__self__")
            )
            yield Remedy(title, backend, _subject(tree), code)


def other_ways(backend: BackendSpec, probe: str, tree: ModuleCall) -> Iterator[Remedy]:
    """Settings, clones and other backends."""
    remedy = partial(Remedy, subject=_subject(tree))
    if _is_dynamo(backend):
        settings = [setting for setting, probes in _DYNAMO_SETTINGS.items() if probe in probes]
        for setting in [*settings, *_INDUCTOR_SETTINGS * (backend.config.get("backend") == "inductor")]:
            config, _, name = setting.split()[0].rpartition(".")
            if hasattr(import_module(config), name):  # an older torch may lack it
                yield remedy(f"set {name}", backend, before=setting)
        for dynamic in {False, True} - {backend.options.get("dynamic")}:
            yield remedy(
                f"dynamic={dynamic}", replace(backend, options={**backend.options, "dynamic": dynamic})
            )
        for title, code in _CLONES.items() if probe in _PROBES_OF_MEMORY else ():
            yield remedy(title, backend, after=code.format(_subject(tree)))
    is_quick = backend.name in (*_WITHOUT_CODE_GENERATION, "make_fx", "export")
    for name in _WITHOUT_CODE_GENERATION if is_quick else _WITH_CODE_GENERATION:
        if name != backend.name:
            yield remedy(f"use {name}", BackendSpec.named(name))
