"""What `gradgauge.compile` gains over the make_fx recipe, eager and `torch.compile`, on the CPU.

    python benchmarks/claims/compiled_derivatives.py [ROW ...]

Each speed is the median ratio of alternating single calls, after both sides have given eager's
result. The `mace` row needs mace-torch and takes about ten minutes with cold caches. For a cold build, point
TORCHINDUCTOR_CACHE_DIR at an empty folder.
"""

import argparse
import copy
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.base.util.devices import peak_bytes
from gradgauge.joint import compile
from gradgauge.models import mace
from gradgauge.runner.timing import race
from gradgauge.scenarios import force_training, forces, pinn
from gradgauge.scenarios.potential import molecule

CPU = torch.device("cpu")
SECONDS = 8.0
RIVAL = "inductor_traced_autograd"


@dataclass(frozen=True)
class Work:
    model: nn.Module
    args: tuple[Tensor, ...]
    loss: Callable[[Any], Tensor]


@dataclass(frozen=True)
class Row:
    work: str
    figure: str
    target: str
    met: bool


def schnet_work() -> Work:
    case = force_training.case(atoms=64, width=32, layers=2)
    return Work(case.fn, case.args, force_training.loss)


def pinn_work() -> Work:
    case = pinn.case(points=1024, width=64)
    return Work(case.fn, case.args, lambda residual: residual)


class MaceForces(nn.Module):
    """Stock MACE with random weights, on one molecule."""

    def __init__(self) -> None:
        super().__init__()
        self.mace = mace.model()

    def forward(self, *molecule: Tensor) -> tuple[Tensor, Tensor]:
        result = self.mace(mace.batch(*molecule), training=True)
        return result["energy"].sum(), result["forces"]


def mace_work() -> Work:
    positions, elements, edges = molecule(24)
    return Work(MaceForces(), (positions, torch.eye(3)[elements % 3], edges), force_training.loss)


def recipe(model: nn.Module, args: tuple[Tensor, ...]) -> Callable[..., Any]:
    """The usual workaround: trace the forward, drop its detaches, and give the graph to torch.compile."""
    weights = dict(model.named_parameters())

    def forward(values: list[Tensor], inputs: tuple[Tensor, ...]) -> Any:
        return torch.func.functional_call(model, dict(zip(weights, values, strict=True)), inputs)

    values = list(weights.values())
    graph = make_fx(forward)(values, args)
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    compiled = torch.compile(graph, dynamic=False, fullgraph=True)
    return lambda *inputs: compiled(values, inputs)


def traced_autograd(model: nn.Module) -> Callable[..., Any]:
    torch._dynamo.config.trace_autograd_ops = True
    return torch.compile(model, dynamic=False)


def training_step(work: Work, route: str) -> tuple[Callable[[], Tensor], nn.Module]:
    """One step of Adam on a copy of the model."""
    model = copy.deepcopy(work.model)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-5)
    routes = {"recipe": partial(recipe, args=work.args), "drop-in": compile, RIVAL: traced_autograd}
    forward, loss_of = routes[route](model) if route in routes else model, work.loss

    def step(*args: Tensor) -> Tensor:
        optimiser.zero_grad()
        loss = loss_of(forward(*args))
        loss.backward()
        optimiser.step()
        return loss.detach()

    return partial(compile(step) if route == "whole step" else step, *work.args), model


def timed(work: Callable[[], Any]) -> Callable[[], float]:
    """On one thread, processor time is the duration without whatever else the machine is doing."""

    def run() -> float:
        started = time.thread_time()
        work()
        return time.thread_time() - started

    return run


def processor_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


def speed(work: str, baseline: Callable[[], Any], ours: Callable[[], Any], of: str, target: float) -> Row:
    found = race(timed(baseline), timed(ours), SECONDS)
    low, high = found.interval
    figure = f"{found.speedup:.2f}x {of} [{low:.2f}, {high:.2f}], {found.contender_seconds * 1e3:.3g} ms"
    return Row(work, figure, f"{target}x", found.speedup >= target)


def memory(work: str, eager: Callable[[], Any], ours: Callable[[], Any]) -> Row:
    ratio = peak_bytes(ours, CPU) / peak_bytes(eager, CPU)
    return Row(f"{work}, peak memory", f"{ratio:.2f} of eager's", "at most 1", ratio <= 1)


def training(name: str, make: Callable[[], Work]) -> Iterator[Row]:
    work = make()
    steps, gradients, builds = {}, {}, {}
    rivals = ["recipe"] if name == "MACE" else ["recipe", RIVAL]  # Dynamo raises on MACE
    for route in ("eager", *rivals, "drop-in", "whole step"):
        started = processor_seconds()
        steps[route], model = training_step(work, route)
        for _ in range(3):
            steps[route]()
        builds[route] = processor_seconds() - started
        gradients[route] = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        error = float((gradients[route] - gradients["eager"]).norm() / gradients["eager"].norm())
        if error > 1e-4:
            sys.exit(f"{name}, {route}: the gradient is {error:.2g} off eager's, so its speed means nothing.")
    yield speed(f"{name}, the recipe itself", steps["eager"], steps["recipe"], "eager", 1.0)
    for route, target in (("drop-in", 1.35), ("whole step", 1.7)):
        for rival in rivals:
            yield speed(f"{name}, {route}", steps[rival], steps[route], rival, target)
        yield memory(f"{name}, {route}", steps["eager"], steps[route])
    share = builds["drop-in"] / builds["recipe"]
    figure = f"{share:.2f} of the recipe's ({builds['drop-in']:.0f} s, {builds['recipe']:.0f} s)"
    yield Row(f"{name}, build", figure, "0.5", share <= 0.5)


def onnxruntime() -> Iterator[Row]:
    case = forces.case(atoms=64, width=32, layers=2, frozen=True)
    eager, ours = partial(case.fn, *case.args), partial(compile(case.fn, "onnxruntime"), *case.args)
    torch.testing.assert_close(ours(), eager(), rtol=1e-4, atol=1e-5)
    yield speed("forces on ONNX Runtime", eager, ours, "eager", 1.6)


def overhead() -> Iterator[Row]:
    """On tensors so small that a call is nearly all overhead."""
    x = torch.ones(4, 4)
    for layers in (1, 16):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(layers)))
        sides = [torch.compile(model, dynamic=False), compile(model)]
        for side in sides:
            torch.testing.assert_close(side(x), model(x))
            side(x).sum().backward()
        steps = [lambda side=side: side(x).sum().backward() for side in sides]
        yield speed(f"overhead, {layers}-layer step", *steps, "torch.compile", 1.0)
        with torch.no_grad():
            calls = [partial(side, x) for side in sides]
            torch.testing.assert_close(calls[0](), calls[1]())
            yield speed(f"overhead, {layers}-layer inference", *calls, "torch.compile", 1.0)


def first_step() -> None:
    step, _ = training_step(schnet_work(), "drop-in")
    started = processor_seconds()
    step()
    print(processor_seconds() - started)


def start_up() -> Iterator[Row]:
    """The first step of a new process, from an empty cache and then from the one that it left."""
    with tempfile.TemporaryDirectory() as cache:
        folders = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "GRADGAUGE_CACHE_DIR"), cache)
        command = [sys.executable, __file__, "--first-step"]
        cold, warm = (float(subprocess.check_output(command, env=os.environ | folders)) for _ in range(2))
    yield Row(
        "warm start-up",
        f"{warm / cold:.2f} of cold ({warm:.1f} s, {cold:.1f} s)",
        "under 0.2",
        warm < cold / 5,
    )


ROWS: dict[str, Callable[[], Iterator[Row]]] = {
    "schnet": partial(training, "SchNet", schnet_work),
    "pinn": partial(training, "PINN", pinn_work),
    "mace": partial(training, "MACE", mace_work),
    "onnxruntime": onnxruntime,
    "overhead": overhead,
    "start-up": start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()!r}; choose from {', '.join(ROWS)}")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.first_step:
        return first_step()
    for name in options.rows or ROWS:
        torch.manual_seed(0)
        if name in ("mace", "onnxruntime") and not importlib.util.find_spec(name):
            print(f"{name}: not measured, because it is not installed")
            continue
        for row in ROWS[name]():
            verdict = "met" if row.met else "MISSED"
            print(f"{row.work:<34}{row.figure:<50}target {row.target:<11}{verdict}", flush=True)


if __name__ == "__main__":
    main()
