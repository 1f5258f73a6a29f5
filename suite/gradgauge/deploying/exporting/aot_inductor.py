"""An AOTInductor package. Its private names are tried on torch 2.8, 2.11, 2.13 and 2.16."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.util.files import without_folders
from gradgauge.deploying.exporting.aot_checks import InputChecks
from gradgauge.deploying.exporting.graph import SIZES_KEY, ExportedGraph, Written, sizes_of
from gradgauge.engines.inductor import InductorEngine
from gradgauge.engines.inductor_folders import private_caches
from gradgauge.engines.stitching import stitch
from gradgauge.engines.symbols import Size, evaluate
from gradgauge.errors import UsageError, summarise

_UNKNOWN_YET = "the sizes, which are known once the package is built"


class _ReadingItsSizes(nn.Module):
    def __init__(self, exported: ExportedGraph) -> None:
        super().__init__()
        self.inner, self.shapes, self.holds = exported.lowered.graph, exported.shapes, exported.holds
        self.symbols = list(exported.lowered.symbols)
        self.unrewritten = exported.unrewritten and _ReadingItsSizes(exported.unrewritten)
        with exported.lowered.mode:
            stitch(self.inner.graph)
        self.inner.recompile()

    def forward(self, *tensors: Tensor) -> Any:
        results = self.inner(*self._sizes(tensors), *tensors)
        if not self.unrewritten:
            return results
        *results, is_finite = results
        otherwise, sizes = self.unrewritten.inner, self.unrewritten._sizes(tensors)
        return torch.cond(
            is_finite,
            lambda: [result.clone() for result in results],
            lambda: [result.clone() for result in otherwise(*sizes, *tensors)],
        )

    def _sizes(self, tensors: Sequence[Tensor]) -> list[Any]:
        sizes = sizes_of(self.shapes, tensors)
        bool(evaluate(self.holds, sizes))  # adds the guards
        return [sizes[symbol] for symbol in self.symbols]


def write(exported: ExportedGraph, engine: InductorEngine, metadata: Mapping[str, str]) -> Written:
    compat.require("aot_inductor")
    if why := engine.unavailable(torch.device("cpu")):  # the wrapper is C++ on a GPU too
        raise UsageError(why)
    try:
        return _built(exported, engine, metadata)
    except RuntimeError as error:
        cause = f"AOTInductor cannot build the graph ({summarise(error).rstrip('.')})"
        raise UsageError(
            f"Cannot export: {cause}. Export to .onnx, or write that step with other ops."
        ) from error


def _built(exported: ExportedGraph, engine: InductorEngine, metadata: Mapping[str, str]) -> Written:
    dim = torch.export.Dim
    free = tuple(
        [dim.AUTO if isinstance(size, Size) else dim.STATIC for size in shape] for shape in exported.shapes
    )
    program = torch.export.export(_ReadingItsSizes(exported), (*exported.example,), dynamic_shapes=(free,))
    settings = {**engine.build_settings(), "aot_inductor.metadata": {SIZES_KEY: _UNKNOWN_YET, **metadata}}
    if hasattr(torch._inductor.config.aot_inductor, "enable_line_tables"):  # they name every header
        settings["aot_inductor.enable_line_tables"] = False
    checks = InputChecks(exported.served_sizes(), exported.input_names)
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder, private_caches(), checks.generated():
        path = f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
        folders = [folder, str(compat.compiler_cache()), str(Path(torch.__file__).parents[1]), sys.prefix]
        return Written(_finished(Path(path), folders, str(checks.sizes)), _load, checks.sizes)


def _finished(package: Path, folders: Sequence[str], sizes: str) -> bytes:
    """The sources quote the commands that built them. They are emptied, since a loader may list them."""
    changes: dict[str, Callable[[bytes], bytes]] = {
        ".cpp": lambda _: b"",
        ".so": lambda content: without_folders(content, folders),
        ".json": lambda content: content.replace(_UNKNOWN_YET.encode(), sizes.encode()),
    }
    finished = io.BytesIO()
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(finished, "w") as new:
        for name in old.namelist():
            new.writestr(name, changes.get(Path(name).suffix, bytes)(old.read(name)))
    return finished.getvalue()


def _load(path: Path) -> Callable[..., Sequence[Tensor]]:
    return torch._inductor.aoti_load_package(str(path))
