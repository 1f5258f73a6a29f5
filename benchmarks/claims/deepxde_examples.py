"""DeepXDE's own examples, trained with their equations unchanged, in eager and under `gradgauge.compile`.

    python benchmarks/claims/deepxde_examples.py CHECKOUT [--engine inductor] [--only NAME ...] [--timeout S]

CHECKOUT is a clone of DeepXDE's repository, and deepxde must be installed. Each example runs in a process of
its own, as far as its first call of `train`. Both sides then take 50 steps of Adam from the same weights.
"""

import argparse
import copy
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

STEPS, AGREEMENT = 50, 1e-3


def compare(model: Any, engine: str) -> dict[str, Any]:
    import torch

    import gradgauge
    from gradgauge.runner.timing import race, timed

    batch = model.data.train_next_batch(None)
    inputs = (*batch[:2], batch[2] if batch[2:] else None)
    weights = [*model.net.parameters(), *model.external_trainable_variables]
    start = copy.deepcopy(weights)
    compiled = gradgauge.compile(model.outputs_losses_train, engine)

    def step(losses: Callable[..., Any]) -> float:
        for weight in weights:
            weight.grad = None
        (loss := losses(*inputs)[1].sum()).backward()
        return loss.item()

    def curve(losses: Callable[..., Any]) -> torch.Tensor:
        for weight, first in zip(weights, start, strict=True):
            weight.data.copy_(first)
        optimiser, seen = torch.optim.Adam(weights, 1e-3), []
        for _ in range(STEPS):
            seen.append(step(losses))
            optimiser.step()
        return torch.tensor(seen)

    theirs, ours = curve(model.outputs_losses_train), curve(compiled)
    speed = race(
        *(timed(lambda each=each: step(each)) for each in (model.outputs_losses_train, compiled)), 0.3
    )
    return {
        "difference": ((ours - theirs).abs() / theirs.abs()).max().item(),
        "speedup": speed.speedup,
        "rewrites": list(compiled.stats.rewrites),
        "in eager": compiled.stats.last_refusal,
    }


def run_example(example: Path, engine: str) -> None:
    import deepxde
    import torch

    def train(model: Any, *_: Any, **__: Any) -> None:
        print(json.dumps(compare(model, engine)), flush=True)
        os._exit(0)

    warnings.simplefilter("ignore")
    deepxde.config.set_random_seed(0)
    deepxde.backend.tf = torch  # some examples call tf.sin, and have the same line for torch as a comment
    deepxde.Model.train = train
    runpy.run_path(str(example), run_name="__main__")


def outcome(example: Path, engine: str, timeout: float) -> dict[str, Any] | str:
    command = [sys.executable, Path(__file__).resolve(), example, "--engine", engine]
    settings = {**os.environ, "DDE_BACKEND": "pytorch", "MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, cwd=example.parent, env=settings, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return f"it took over {timeout:g} s"
    last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    return json.loads(last) if last.startswith("{") else last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--engine", default="inductor")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--timeout", type=float, default=900)
    given = parser.parse_args()
    if given.checkout.is_file():
        return run_example(given.checkout, given.engine)
    speeds, scratch = [], tempfile.TemporaryDirectory()  # the examples write files beside themselves
    shutil.copytree(given.checkout / "examples", scratch.name, dirs_exist_ok=True)
    for example in sorted(Path(scratch.name).glob("pinn_*/*.py")):
        if "pytorch" in example.read_text("utf-8").partition("\n")[0] and example.stem in (
            given.only or [example.stem]
        ):
            found = outcome(example, given.engine, given.timeout)
            print(f"{example.stem}: {found}", flush=True)
            if isinstance(found, dict) and found["difference"] < AGREEMENT and not found["in eager"]:
                speeds.append(found["speedup"])
    mean = f", at {geometric_mean(speeds):.2f} times its speed (geometric mean)" if speeds else ""
    print(f"{len(speeds)} examples compile and agree with eager{mean}.")


if __name__ == "__main__":
    main()
