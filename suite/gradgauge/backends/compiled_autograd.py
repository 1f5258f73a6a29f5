"""`torch.compile` with compiled autograd: each whole backward pass is captured, hooks and all."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from gradgauge.backends.base import Compiled, Evidence
from gradgauge.backends.dynamo import Counted, TorchCompile, forget_compiled_frames
from gradgauge.backends.recipe import Recipe, keywords
from gradgauge.base import compat

# The public switch, `config.compiled_autograd`, reaches only a backward inside the compiled function.
_ENABLE = "torch._dynamo.compiled_autograd._enable"
_enable = compat.private(_ENABLE)


class _Backward(Counted):
    """The graphs that compiled autograd captures are the backward, and have none of their own."""

    def _note(self, results: Any, args: Any, before: set[Any]) -> None:
        self._backward += 1

    def compile(self, graph: torch.fx.GraphModule) -> Callable[..., Any]:
        return torch.compile(graph, backend=self)


class _BothPasses(Counted):
    def __init__(self, fn: Callable[..., Any], real: Any, own_blocks: bool, **options: Any) -> None:
        self.backward = _Backward(fn, real, own_blocks=False)
        super().__init__(fn, real, own_blocks, **options)

    def _watch_backward(self, node: Any) -> None:
        """A hook would be captured too, and so change what is judged."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), self.backward.watching():
            yield

    def evidence(self) -> Evidence:
        found, backward = super().evidence(), self.backward.evidence()
        facts = {**found.facts, "backward_graphs": backward.facts["graphs"]}
        return replace(found, backward=backward.backward, facts=facts)


class CompiledAutograd(TorchCompile):
    _latest: _BothPasses  # compiling resets Dynamo, so no earlier one is called again

    def unavailable(self, device: torch.device) -> str | None:
        return compat.turned_off("compiled_autograd") or super().unavailable(device)

    @contextmanager
    def switches(self) -> Iterator[None]:
        def compile_backward(graph: torch.fx.GraphModule) -> Callable[..., Any]:
            return self._latest.backward.compile(graph)

        with super().switches(), _enable(compile_backward, dynamic=bool(self._dynamic)):
            yield

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        forget_compiled_frames()
        options = {"dynamic": self._dynamic, "fullgraph": self._fullgraph}
        self._latest = _BothPasses(fn, self._real(), self._own_blocks, **options)
        return self._latest

    def recipe(self) -> Recipe:
        forward = super().recipe()
        given = {"backend": self._backend, "mode": self._mode, "options": self._options}
        options = keywords(**{key: value for key, value in given.items() if value})
        setup = (
            "import atexit",
            f"compile_backward = lambda graph: torch.compile(graph{options})",
            f"capturing = {_ENABLE}(compile_backward, dynamic={bool(self._dynamic)})",
            "capturing.__enter__()",
            "atexit.register(capturing.__exit__, None, None, None)",
        )
        return replace(
            forward,
            stage="compiled autograd",
            setup=(*forward.setup, *setup),
            earlier=(*forward.earlier, forward),
            without_each_part=(),
        )
