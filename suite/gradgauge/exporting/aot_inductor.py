"""An AOTInductor package. Its private names are tried on torch 2.13."""

import io
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.runtime.cache_dir_utils import cache_dir

from gradgauge.engines.inductor import InductorEngine
from gradgauge.engines.stitching import stitch
from gradgauge.engines.symbols import Size, evaluate
from gradgauge.exporting.graph import ExportedGraph, Written, sizes_of
from gradgauge.util.files import without_folders


class _ReadingItsSizes(nn.Module):
    def __init__(self, exported: ExportedGraph) -> None:
        super().__init__()
        self.inner, self.shapes, self.holds = exported.lowered.graph, exported.shapes, exported.holds
        self.symbols = list(exported.lowered.symbols)

    def forward(self, *tensors: Tensor) -> Any:
        sizes = sizes_of(self.shapes, tensors)
        bool(evaluate(self.holds, sizes))  # adds the guards
        return self.inner(*(sizes[symbol] for symbol in self.symbols), *tensors)


@contextmanager
def _always_checking_inputs() -> Iterator[None]:
    """Unless a variable is set when it runs, a package reads any tensor as if it had the traced strides."""
    generate = CppWrapperCpu.generate_input_output_runtime_checks

    def unconditional(wrapper: Any) -> None:
        wrapper.prefix.writeline('#define getenv(name) "1"')
        generate(wrapper)
        wrapper.prefix.writeline("#undef getenv")

    with patch.object(CppWrapperCpu, generate.__name__, unconditional):
        yield


def write(exported: ExportedGraph, engine: InductorEngine, metadata: Mapping[str, str]) -> Written:
    lowered, dim = exported.lowered, torch.export.Dim
    with lowered.mode:
        stitch(lowered.graph.graph)
    lowered.graph.recompile()
    free = tuple(
        [dim.AUTO if isinstance(size, Size) else dim.STATIC for size in shape] for shape in exported.shapes
    )
    program = torch.export.export(_ReadingItsSizes(exported), (*exported.example,), dynamic_shapes=(free,))
    settings = {**engine.settings, "aot_inductor.metadata": dict(metadata)}
    if hasattr(torch._inductor.config.aot_inductor, "enable_line_tables"):  # they name every header
        settings["aot_inductor.enable_line_tables"] = False
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder, _always_checking_inputs():
        path = f"{folder}/model.pt2"
        torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=settings)
        content = _without_paths(
            Path(path), [folder, cache_dir(), str(Path(torch.__file__).parents[1]), sys.prefix]
        )
    return Written(content, _load)


def _without_paths(package: Path, folders: Sequence[str]) -> bytes:
    """The library is built, so its sources can go. They quote the commands that built it."""
    cleaned = io.BytesIO()
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(cleaned, "w") as new:
        for name in old.namelist():
            if not name.endswith(".cpp"):
                new.writestr(
                    name, without_folders(old.read(name), folders) if name.endswith(".so") else old.read(name)
                )
    return cleaned.getvalue()


def _load(path: Path) -> Callable[..., Sequence[Tensor]]:
    return torch._inductor.aoti_load_package(str(path))
