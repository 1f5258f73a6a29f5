"""How much faster a head trains when its frozen trunk runs on ONNX Runtime. The target is 1.4 times eager.

python benchmarks/claims/hybrid.py [--size small|large] [--seconds 5]
"""

import argparse

import torch

from gradgauge.backends.eager import Eager
from gradgauge.backends.hybrid import HybridBackend
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import ScenarioSource
from gradgauge.runner.specs import CaseSpec
from gradgauge.runner.timed_step import TimedStep
from gradgauge.runner.timing import race

TARGET = 1.4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="small")
    parser.add_argument("--seconds", type=float, default=5.0)
    arguments = parser.parse_args()
    source = ScenarioSource.of(Catalog().scenario("finetune_head"), arguments.size)
    prepared = CaseSpec(source, "cpu").prepare()
    eager, hybrid = TimedStep.of(prepared, Eager()), TimedStep.of(prepared, HybridBackend("onnxruntime"))
    result = race(eager, hybrid, arguments.seconds)
    low, high = result.interval
    print(
        f"finetune_head ({arguments.size}), hybrid on ONNX Runtime, {torch.get_num_threads()} thread(s): "
        f"{result.speedup:.2f}x eager [{low:.2f}, {high:.2f}], target {TARGET}x; "
        f"eager step {result.baseline_seconds * 1e3:.0f} ms, compile {hybrid.compile_seconds:.1f} s"
    )


if __name__ == "__main__":
    main()
