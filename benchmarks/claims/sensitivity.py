"""The smallest error that is always caught, and the false alarms, on the tests' random graphs."""

import sys
from functools import partial
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from planting import judged, swapped_for
from random_graphs import FAULTS, random_graph

GRAPHS = 40
ERRORS = [digit * 10.0**power for power in range(-12, 1) for digit in (1, 2, 5)]
FIRST_GUESS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}

for dtype, guess in FIRST_GUESS.items():
    alarms, smallest = 0, []
    for seed in range(GRAPHS):
        args, make = random_graph(seed, dtype)
        alarms += judged(make(), args, swapped_for(make(rewritten=True))).verdict != "ok"
        fault = list(FAULTS.values())[seed % len(FAULTS)]
        caught = (
            error
            for error in ERRORS
            if error >= guess
            and judged(make(), args, swapped_for(make(True, partial(fault, error=error)))).verdict == "wrong"
        )
        smallest.append(next(caught, float("inf")))
    print(
        f"{dtype}: {alarms} false alarms in {GRAPHS} graphs; "
        f"caught in half from {sorted(smallest)[GRAPHS // 2]:.0e}, in all from {max(smallest):.0e}"
    )
