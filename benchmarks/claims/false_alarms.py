"""The rate of false alarms: the models of `healthy_models.py`, each under five seeds.

    python benchmarks/claims/false_alarms.py [MODEL ...]

Every seed meets `gradcheck`, and `first_order` under Inductor's decompositions, which round otherwise than
eager. The first seed also meets Inductor's own kernels, and the second meets bfloat16 autocast.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import healthy_models
import torch

import gradgauge
from gradgauge.backends.dynamo import TorchCompile
from gradgauge.results import Cell

SEEDS = 5


def cells_of(name: str, seed: int) -> list[Cell]:
    torch.manual_seed(seed)
    case, decomposed = getattr(healthy_models, name)(), TorchCompile("aot_eager_decomp_partition")
    runs: list[tuple[Any, str]] = [("eager", "gradcheck"), (decomposed, "first_order")]
    runs += {0: [("inductor", "first_order")], 1: [(decomposed, "autocast")]}.get(seed, [])
    return [
        gradgauge.check(*case, backends=[backend], probes=[probe], autocast="bfloat16", isolate=False).cells[
            0
        ]
        for backend, probe in runs
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    verdicts: Counter[str] = Counter()
    for name in sys.argv[1:] or healthy_models.MODELS.split():
        for seed in range(SEEDS):
            for cell in cells_of(name, seed):
                verdicts[cell.verdict.value] += 1
                if cell.verdict != "ok":
                    print(f"{name}, seed {seed}, {cell.backend}, {cell.probe}: {cell.verdict}. {cell.detail}")
        print(f"After {name}: {dict(verdicts)}", flush=True)
