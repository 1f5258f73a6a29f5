"""What the guards and the backstop of `gradgauge.compile` cost, beside another checkout of gradgauge.

    git worktree add ../released ab7405a
    python benchmarks/claims/compile_guards.py ../released [ROW ...]

Each checkout runs in a process of its own, and the two take turns in random order. A figure is the ratio of
their total processor times, so the calls that the backstop verifies count in full. It exits 1 on a miss.
"""

import argparse
import gc
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import nn

from gradgauge.joint import compile
from gradgauge.scenarios import force_training

HERE = Path(__file__).parents[2]
TURNS = 500
Step = Callable[[], object]


def schnet(annealed: bool = False) -> Step:
    case = force_training.case(atoms=64, width=32, layers=2)
    optimiser, model = torch.optim.Adam(case.fn.parameters(), lr=1e-5), compile(case.fn)
    schedule = {"weight": 1.0}
    weighted = compile(lambda result: schedule["weight"] * force_training.loss(result))

    def step() -> None:
        schedule["weight"] *= 0.9999
        optimiser.zero_grad()
        (weighted if annealed else force_training.loss)(model(*case.args)).backward()
        optimiser.step()

    return step


def tiny(layers: int, trains: bool) -> Step:
    """On tensors so small that a call is nearly all overhead."""
    model = compile(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(layers))))
    x = torch.ones(4, 4)
    torch.set_grad_enabled(trains)
    return (lambda: model(x).sum().backward()) if trains else partial(model, x)


def lookup() -> Step:
    """The same, with an index to check."""
    model, tokens = compile(nn.Embedding(4, 4)), torch.arange(4)
    return lambda: model(tokens).sum().backward()


SPEEDS: dict[str, tuple[Callable[[], Step], int, float]] = {
    "schnet": (schnet, 5_000, 1.02),
    "1-layer-step": (partial(tiny, 1, True), 20_000, 1.0),
    "1-layer-inference": (partial(tiny, 1, False), 20_000, 1.0),
    "embedding-step": (lookup, 20_000, 1.0),
    "16-layer-step": (partial(tiny, 16, True), 20_000, 1.0),
    "16-layer-inference": (partial(tiny, 16, False), 20_000, 1.0),
}
"""How to make the step, how many are timed, and the largest ratio that meets the target."""


def serve(row: str) -> None:
    """Run as many steps as each line of input says, and answer with their processor time."""
    step = SPEEDS[row][0]()
    for line in sys.stdin:
        started = time.thread_time()
        for _ in range(int(line)):
            step()
        print(time.thread_time() - started, flush=True)


def speed(row: str, other: Path) -> bool:
    _, steps, target = SPEEDS[row]
    with ExitStack() as stack:
        sides = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, str(checkout), row, "--serve"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"PYTHONPATH": str(checkout / "suite")},
                )
            )
            for checkout in (other, HERE)
        ]

        def turn(side: int, count: int) -> float:
            asks, answers = sides[side].stdin, sides[side].stdout
            assert asks and answers
            print(count, file=asks, flush=True)
            return float(answers.readline())

        for side in (0, 1):
            turn(side, 3)  # the builds
        totals = [0.0, 0.0]
        for _ in range(TURNS):
            for side in random.sample((0, 1), 2):
                totals[side] += turn(side, steps // TURNS)
    theirs, ours = (total / steps * 1e6 for total in totals)
    figure = f"{ours / theirs:.3f} of the other's time ({ours:.0f} and {theirs:.0f} us a call)"
    return reported(row, figure, ours / theirs, target)


def memory() -> bool:
    step, sizes = schnet(annealed=True), []
    for calls in (500, 4_500):
        for _ in range(calls):
            step()
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    figure = f"{sizes[1] / sizes[0]:.3f} ({sizes[1]:.1f} MB after 5,000 calls, {sizes[0]:.1f} after 500)"
    return reported("memory", figure, sizes[1] / sizes[0], 1.05)


def reported(row: str, figure: str, ratio: float, target: float) -> bool:
    print(f"{row:<20}{figure:<62}target {target:<6}{'met' if ratio <= target else 'MISSED'}", flush=True)
    return ratio <= target


def main() -> None:
    rows = [*SPEEDS, "memory"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; all by default")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"unknown row {unknown.pop()!r}; choose from {', '.join(rows)}")
    if not (options.checkout / "suite" / "gradgauge").is_dir():
        parser.error(f"{options.checkout} is no checkout of gradgauge; make one with `git worktree add`")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.serve:
        return serve(*options.rows)
    met = [memory() if row == "memory" else speed(row, options.checkout) for row in options.rows or rows]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
