"""The calls and compiles of `check --for training`, in one process that judges and times nothing.

    python benchmarks/claims/bare_loop.py CASE BACKEND

It prints the processor time that went into choosing the calls, which is no part of the loop.
"""

import sys
import time

import torch

from gradgauge.backends.eager import Eager
from gradgauge.probes import load_probe
from gradgauge.probes.context import ProbeContext
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import resolve_source
from gradgauge.runner.catalog.uses import USES
from gradgauge.runner.compiling import compile_copy
from gradgauge.runner.specs import DEFAULT_WARMUP, BackendSpec, CaseSpec

if __name__ == "__main__":
    torch.set_num_threads(1)
    prepared = CaseSpec(resolve_source(sys.argv[1], Catalog())).prepare()
    backend, choosing = BackendSpec.named(sys.argv[2]).build(), 0.0
    for probe in USES["training"].probes:
        started = time.process_time()
        all_series = list(load_probe(probe)(ProbeContext(prepared, DEFAULT_WARMUP)))
        choosing += time.process_time() - started
        for series in all_series:
            for side in [Eager()] if series.doubts_eager else [Eager(), backend]:
                interpreter = compile_copy(prepared, side, series.calls[0], series).interpreter
                for call in series.calls:
                    interpreter.run(call)
    print(choosing)
