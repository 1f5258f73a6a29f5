"""Exported forces: their agreement with eager from C++ and ONNX Runtime, and their speed.

    python benchmarks/claims/exported.py schnet|mace FOLDER [--speed]

It needs ASE, and for `mace` mace-torch. Files that are in the folder already are used again.
"""

import argparse
import runpy
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from ase import Atoms
from compiled_derivatives import MaceForces, timed
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

import gradgauge
from gradgauge.runner.timing import race

EXAMPLES = Path(__file__).parents[2] / "examples"
example = runpy.run_path(str(EXAMPLES / "molecular_dynamics.py"))


class MaceWithStress(MaceForces):
    """Stock MACE behind the arguments that the C++ example passes."""

    def forward(self, positions: Tensor, numbers: Tensor, edges: Tensor, shifts: Tensor, cell: Tensor) -> Any:
        data = {
            "positions": positions.detach(),
            "node_attrs": (numbers[:, None] == self.mace.atomic_numbers).float(),
            "edge_index": edges,
            "shifts": shifts @ cell,
            "unit_shifts": shifts,
            "cell": cell,
            "batch": torch.zeros_like(numbers),
            "ptr": torch.arange(2) * positions.shape[0],
        }
        result = self.mace(data, compute_stress=True)
        return result["energy"][0], result["forces"], result["stress"][0]


def structure(count: int, cutoff: float) -> Atoms:
    """A jittered lattice, a few neighbours wide."""
    side, random = int(np.ceil(count ** (1 / 3))), np.random.default_rng(count)
    sites = np.stack(np.unravel_index(np.arange(count), (side,) * 3), -1) + random.uniform(
        0.3, 0.7, (count, 3)
    )
    return Atoms(
        random.choice([1, 6, 8], count), sites * 0.6 * cutoff, cell=[side * 0.6 * cutoff] * 3, pbc=True
    )


def build_program(program: Path) -> None:
    home = Path(torch.__file__).parent
    flags = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(
        ["c++", "-std=c++20", str(EXAMPLES / "forces.cpp"), "-o", str(program), *flags], check=True
    )


def from_cpp(program: Path, package: Path, atoms: Atoms) -> list[Tensor]:
    rows = [
        atoms.cell.array.flatten(),
        *([n, *x] for n, x in zip(atoms.numbers, atoms.positions, strict=True)),
    ]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    printed = subprocess.run(
        [program, package], input=text, text=True, stdout=subprocess.PIPE, check=True
    ).stdout
    return [torch.tensor(list(map(float, line.split()[1:]))) for line in printed.splitlines()]


def onnx_session(file: Path) -> Callable[..., Sequence[Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    names = [end.name for end in session.get_inputs()]
    return lambda *tensors: session.run(None, {n: x.numpy() for n, x in zip(names, tensors, strict=True)})


def plain_package(model: Any, args: tuple[Tensor, ...], file: Path) -> Callable[..., Any]:
    """The usual route: `make_fx` through `autograd.grad`, then `torch.export` and AOTInductor."""
    if not file.exists():
        tracer = make_fx(
            model, core_aten_decompositions(), tracing_mode="symbolic", _allow_non_fake_inputs=True
        )
        auto = torch.export.Dim.AUTO
        sizes = {0: auto}, {0: auto}, {1: auto}, {0: auto}, {}
        program = torch.export.export(tracer(*args), args, dynamic_shapes=sizes)
        torch._inductor.aoti_compile_and_package(program, package_path=str(file))
    return torch._inductor.aoti_load_package(str(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=("schnet", "mace"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speed", action="store_true", help="on 64 atoms")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, cutoff = (
        (example["SchNet"](), example["CUTOFF"]) if options.model == "schnet" else (MaceWithStress(), 3.0)
    )
    model.eval().requires_grad_(False)
    args = example["tensors_of"](structure(64, cutoff), cutoff)
    compiled = gradgauge.compile(model, "eager")
    compiled(*args)
    options.folder.mkdir(exist_ok=True)
    onnx, package = (options.folder / f"{options.model}{suffix}" for suffix in (".onnx", ".pt2"))
    for file in (onnx, package):
        if not file.exists():
            compiled.export(file, {"cutoff": cutoff})
    if not (program := options.folder.resolve() / "forces").exists():
        build_program(program)

    session = onnx_session(onnx)
    for count in (5, 200):
        tensors = example["tensors_of"](atoms := structure(count, cutoff), cutoff)
        for route, results in (
            ("C++", from_cpp(program, package, atoms)),
            ("ONNX Runtime", session(*tensors)),
        ):
            pairs = zip(map(torch.as_tensor, results), model(*tensors), strict=True)
            errors = (
                f"{(got.flatten() - eager.flatten()).norm() / eager.norm():.1e}" for got, eager in pairs
            )
            print(
                f"{count} atoms, {route}: relative errors of energy, forces and stress", *errors, flush=True
            )
    if options.speed:
        plain = plain_package(model, args, options.folder / f"{options.model}-plain.pt2")
        for title, baseline, route in (
            ("make_fx and AOTInductor, against eager", model, plain),
            (".pt2, against make_fx and AOTInductor", plain, torch._inductor.aoti_load_package(str(package))),
            ("gradgauge.compile, against make_fx and AOTInductor", plain, gradgauge.compile(model)),
            (".onnx, against eager", model, session),
        ):
            route(*args)
            result = race(timed(partial(baseline, *args)), timed(partial(route, *args)), seconds=4)
            print(f"{title}: {result.speedup:.2f} times the speed", flush=True)


if __name__ == "__main__":
    main()
