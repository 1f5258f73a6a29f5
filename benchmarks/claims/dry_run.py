"""What a dry run costs beside Torch-TensorRT's own, and at ten times the depth.

    python benchmarks/claims/dry_run.py [--depth 8] [--rounds 3]

Both sides start from the module, so both pay for the export. Times are CPU seconds, taken in turn.
"""

import argparse
import contextlib
import io
import time
import warnings
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import gradgauge
from gradgauge.engines.tensorrt import TensorRTEngine, stand_ins

FORCED = {"torch.ops.aten.sigmoid.default"}


class Block(nn.Module):
    """Holds one op that is forced to PyTorch, so segments grow with the depth as ops do."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(
                layer
                for _ in range(2)
                for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x).sigmoid()


def network(depth: int) -> tuple[nn.Module, tuple[Tensor]]:
    return nn.Sequential(*(Block() for _ in range(depth))).eval(), (torch.randn(1, 8, 16, 16),)


def ours(route: str, model: nn.Module, args: tuple[Tensor]) -> None:
    gradgauge.partition(model, args, route=route, torch_executed_ops=FORCED).document()


def theirs(model: nn.Module, args: tuple[Tensor]) -> None:
    with (
        TensorRTEngine().library(),
        stand_ins.torch_tensorrt() as library,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        library.dynamo.compile(torch.export.export(model, args), args, dryrun=True, torch_executed_ops=FORCED)


def ratio(first: Callable[[], None], second: Callable[[], None], rounds: int) -> str:
    def seconds(work: Callable[[], None]) -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    pairs = [(seconds(first), seconds(second)) for _ in range(rounds)]
    times = (median(side) for side in zip(*pairs, strict=True))
    return "{:5.2f}x  ({:.2f} s against {:.2f} s)".format(median(a / b for a, b in pairs), *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FutureWarning)
    depth, rounds = arguments.depth, arguments.rounds
    shallow, deep = network(depth), network(10 * depth)
    for warm_up in (theirs, partial(ours, "stock"), partial(ours, "joint")):
        warm_up(*network(1))
    for blocks, case in ((depth, shallow), (10 * depth, deep)):
        found = ratio(partial(ours, "stock", *case), partial(theirs, *case), rounds)
        print(
            f"{f'stock against Torch-TensorRT, {blocks} blocks':<45}{found}  target: at most 1.5x", flush=True
        )
    for route in ("stock", "joint"):
        found = ratio(partial(ours, route, *deep), partial(ours, route, *shallow), rounds)
        print(f"{f'{route}, {10 * depth} blocks against {depth}':<45}{found}  target: about 10x", flush=True)


if __name__ == "__main__":
    main()
