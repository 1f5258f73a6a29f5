"""How often `compare --run` finds a planted slowdown of an Inductor step, and one that is not there.

    python benchmarks/claims/compare_run.py [--trials 20] [--percent 3] [--load 1]

A trial runs the command twice: on two identical folders, and on one whose model works through more rows.
A step has a fixed cost too, so the price of a row is first measured from a far larger addition.
Meanwhile `--load` other processes multiply matrices in bursts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

_ROWS, _ROWS_TO_PRICE = 3200, 640
_CASE = """import torch
from torch import nn

def case():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    return model, (torch.randn({rows}, 64),)
"""
_LOAD = """import random, time, numpy
matrix = numpy.ones((600, 600))
while True:
    until = time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < until:
        matrix @ matrix
    time.sleep(random.uniform(0, 0.3))
"""


def compared(folder: Path, new: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "gradgauge", "compare", "--run", "model.py", "old", new, "--json"]
    found = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)
    low, high = found["interval"]
    pairs = " ".join(f"{ratio:.3f}" for ratio in found["pairs"])
    print(f"{new:>7}: {found['ratio']:.3f} ({low:.3f} to {high:.3f}) from {pairs}", flush=True)
    return found


def write_version(folder: Path, rows: int) -> None:
    folder.mkdir()
    (folder / "model.py").write_text(_CASE.format(rows=rows))


def plant(folder: Path, percent: float) -> None:
    write_version(folder / "larger", _ROWS + _ROWS_TO_PRICE)
    price = (compared(folder, "larger")["ratio"] - 1) / _ROWS_TO_PRICE
    more = 8 * round(percent / 100 / price / 8)  # whole vectors, as the other versions have
    print(f"{more} more rows should cost {more * price:.2%}.", flush=True)
    write_version(folder / "planted", _ROWS + more)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--percent", type=float, default=3.0)
    parser.add_argument("--load", type=int, default=1)
    arguments = parser.parse_args()
    load = [subprocess.Popen([sys.executable, "-c", _LOAD]) for _ in range(arguments.load)]
    try:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for version in ("old", "same"):
                write_version(folder / version, _ROWS)
            plant(folder, arguments.percent)
            trials = [
                (compared(folder, "same"), compared(folder, "planted")) for _ in range(arguments.trials)
            ]
    finally:
        for process in load:
            process.kill()
    same, planted = zip(*trials, strict=True)
    print(f"The planted slowdown measures {median(each['ratio'] for each in planted) - 1:.2%} in the median.")
    print(f"Found it in {sum(each['slower'] for each in planted)} of {len(trials)} trials.")
    print(f"Reported a slowdown between identical folders in {sum(each['slower'] for each in same)}.")


if __name__ == "__main__":
    main()
