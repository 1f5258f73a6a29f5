"""The rate of false alarms: the models of `healthy_models.py`, each under five seeds.

    python benchmarks/claims/false_alarms.py [MODEL ...]

Every seed meets `gradcheck`, and `first_order` under a backend that rounds each op otherwise than eager. The
first two also meet bfloat16 autocast there. The first meets a compiler: Inductor, or for the models of
Transformers, which are slow to build, only its decompositions.
"""

import sys
import warnings
from collections import Counter
from typing import Any

import healthy_models
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

import gradgauge
from gradgauge.backends.base import Backend, Compiled
from gradgauge.backends.dynamo import TorchCompile
from gradgauge.results import Cell

SEEDS = 5
_WIDER = {torch.float32: torch.float64, torch.bfloat16: torch.float32}


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(_WIDER.get(x.dtype, x.dtype), copy=True)


class _RoundingOnce(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags:
            return op(*args, **kwargs)
        wide_args = tree_map_only(torch.Tensor, _widened, args)
        made = op(*args, **kwargs)
        try:
            wide = op(*wide_args, **kwargs)
        except RuntimeError:  # it mixes dtypes in a way of its own
            return made
        return tree_map(
            lambda x, y: x.copy_(y) if torch.is_tensor(x) and x.dtype in _WIDER else x, made, wide
        )


class Wide(Backend):
    """Each op works in a wider dtype and rounds once, as a fused kernel does."""

    def switches(self) -> Any:
        return _RoundingOnce()

    def compile(self, fn: Any, args: Any, kwargs: Any) -> Compiled:
        return Compiled(fn)


def cells_of(name: str, seed: int) -> list[Cell]:
    torch.manual_seed(seed)
    case = getattr(healthy_models, name)()
    is_slow = name in healthy_models.OF_TRANSFORMERS
    compiler = TorchCompile("aot_eager_decomp_partition" if is_slow else "inductor")
    runs: list[tuple[Any, str]] = [("eager", "gradcheck"), (Wide(), "first_order")]
    runs += [(Wide(), "autocast")] * (seed < 2) + [(compiler, "first_order")] * (seed == 0)
    options: dict[str, Any] = {"autocast": "bfloat16", "isolate": False}
    return [gradgauge.check(*case, backends=[x], probes=[probe], **options).cells[0] for x, probe in runs]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    verdicts: Counter[str] = Counter()
    for name in sys.argv[1:] or [*healthy_models.OTHERS, *healthy_models.OF_TRANSFORMERS]:
        for seed in range(SEEDS):
            for cell in cells_of(name, seed):
                verdicts[cell.verdict.value] += 1
                if cell.verdict != "ok":
                    print(f"{name}, seed {seed}, {cell.backend}, {cell.probe}: {cell.verdict}. {cell.detail}")
        print(f"After {name}: {dict(verdicts)}", flush=True)
