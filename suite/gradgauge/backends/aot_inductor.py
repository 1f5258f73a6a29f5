"""`make_fx`, `torch.export` and AOTInductor: how forces are deployed. The results have no backward."""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.backends.flat import Layout, flattened, traced_on_copies
from gradgauge.backends.recipe import Recipe
from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.objects.graph import leaves_under
from gradgauge.base.objects.reach import reach
from gradgauge.base.util.machine import missing_cpp_compiler
from gradgauge.errors import Unfit

_decompositions = compat.private("torch._decomp.core_aten_decompositions")
_sizes_config = compat.private("torch.fx.experimental._config")

_PACKAGE, _TRACKED = "model.pt2", "requires_grad.json"
_NO_BACKWARD = "AOTInductor serves only results that need no further backward. Freeze the weights and inputs"
_AS_SOURCE = """\
from torch.fx.experimental.proxy_tensor import make_fx
def packaged(model, args):
    graph = make_fx(lambda *tensors: model(*tensors), torch._decomp.core_aten_decompositions())(*args)
    package = torch._inductor.aoti_compile_and_package(torch.export.export(graph, args, strict=False))
    return torch._inductor.aoti_load_package(package)"""


class _Packaged(Compiled):
    """Frozen weights are part of the package. Those that are trained are its first inputs."""

    def __init__(self, folder: Path, trained: Sequence[Tensor] = ()) -> None:
        self._files = {} if trained else {file.name: file.read_bytes() for file in folder.iterdir()}
        self._runs = 0
        package = torch._inductor.aoti_load_package(str(folder / _PACKAGE))
        # An energy that the function differentiates itself requires grad, though in nothing of the caller's.
        tracked = json.loads((folder / _TRACKED).read_bytes())

        def run(*tensors: Tensor) -> list[Tensor]:
            if any(tracked) and any(tensor.requires_grad for tensor in tensors):
                raise Unfit(_NO_BACKWARD)
            results = package(*(tensor.detach().contiguous() for tensor in (*trained, *tensors)))
            self._runs += 1
            return [y.requires_grad_(flag) for y, flag in zip(results, tracked, strict=True)]

        super().__init__(Layout.load(folder).restored(run))

    def evidence(self) -> Evidence:
        return Evidence(self._runs)

    def save(self, folder: Path) -> None:
        if not self._files:
            raise Unfit("a package holds only frozen weights")
        for name, content in self._files.items():
            (folder / name).write_bytes(content)


def _exported(
    module: nn.Module, trained: Mapping[str, Tensor], inputs: Sequence[Tensor], symbolic: bool
) -> tuple[torch.export.ExportedProgram, list[bool]]:
    mode = {"tracing_mode": "symbolic", "_allow_non_fake_inputs": True} if symbolic else {}
    with _sizes_config.patch(use_duck_shape=False):
        table = _decompositions()
        graph, tracked = traced_on_copies(module, trained, inputs, decomposition_table=table, **mode)
    free = [dict.fromkeys(range(x.dim() * symbolic), torch.export.Dim.AUTO) for x in inputs]
    given = tuple(x.detach().contiguous() for x in (*trained.values(), *inputs))
    sizes: Any = torch.export.ShapesCollection()
    for tensor, dimensions in zip(given[len(trained) :], free, strict=True):
        sizes[tensor] = dimensions
    return torch.export.export(graph, given, dynamic_shapes=sizes, strict=False), tracked


class AotInductor(Backend):
    """With `dynamic`, one package serves every size, if the function can be traced so."""

    def __init__(self, dynamic: bool = True, options: Mapping[str, Any] | None = None) -> None:
        self._dynamic, self._options = dynamic, dict(options or {})

    def unavailable(self, device: torch.device) -> str | None:
        return missing_cpp_compiler()

    def compile(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Compiled:
        module, inputs, layout = flattened(fn, args, kwargs)
        given = reach(fn, {"arguments": (args, kwargs)}).tensors.values()
        asked = {id(tensor) for tensor in (*given, *inputs) if tensor.requires_grad}
        if any(x.grad_fn for x in inputs) or asked & leaves_under(pytree.tensors(module(*inputs))).keys():
            raise Unfit(_NO_BACKWARD)
        trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        exported = None
        with suppress(Exception):
            exported = _exported(module, trained, inputs, symbolic=True) if self._dynamic else None
        program, tracked = exported or _exported(module, trained, inputs, symbolic=False)
        with tempfile.TemporaryDirectory(prefix="gradgauge-") as name:
            folder = Path(name)
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(folder / _PACKAGE), inductor_configs=dict(self._options)
            )
            layout.save(folder)
            (folder / _TRACKED).write_text(json.dumps(tracked))
            return _Packaged(folder, list(trained.values()))

    def load(self, folder: Path) -> Compiled:
        return _Packaged(folder)

    def recipe(self) -> Recipe:
        return Recipe("the trace, or the code for it", "packaged(model, args)", (_AS_SOURCE,), traces=True)
