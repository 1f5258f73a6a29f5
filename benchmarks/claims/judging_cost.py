"""What `first_order` costs on DistilBERT, in eager steps and in eager's memory, at two batch sizes."""

import argparse
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from gradgauge.case import Case
from gradgauge.runner import jobs
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.specs import BackendSpec, CaseSpec
from gradgauge.runner.worker import Returned


class DistilBert:
    name = "distilbert"

    def __init__(self, batch: int, length: int) -> None:
        self.batch, self.length = batch, length
        self.loading_seconds = 0.0

    def load(self) -> Case:
        started = time.process_time()
        from pretrained import distilbert

        case = Case(*distilbert(self.batch, self.length))
        self.loading_seconds = time.process_time() - started
        return case


def eager_step(source: DistilBert) -> float:
    case, seconds = source.load(), []
    for _ in range(3):
        started = time.process_time()
        case.fn.zero_grad()  # type: ignore[attr-defined]
        case.fn(**case.kwargs)[0].square().sum().backward()
        seconds.append(time.process_time() - started)
    return min(seconds)


def probe(source: DistilBert, backend: str) -> float:
    from torch._dynamo.utils import calculate_time_spent

    started, clock = time.process_time(), time.perf_counter()
    outcome: Any = jobs.judge_cell(CaseSpec(source), BackendSpec.named(backend), "first_order", None)
    assert outcome.verdict == "ok", outcome.detail
    busy = time.process_time() - started
    # torch clocks its compiling by the wall, so that time is scaled to this process's share of a core.
    compiling = calculate_time_spent()["total_wall_time"] * min(1.0, busy / (time.perf_counter() - clock))
    return busy - source.loading_seconds - compiling


def with_peak(work: Callable[[], float]) -> tuple[float, float]:
    return work(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    isolation = Isolation(timeout=3600, import_path=(Path(__file__).parent,))
    for batch in options.batches:
        source, measured = DistilBert(batch, options.length), []
        for work in (partial(eager_step, source), partial(probe, source, options.backend)):
            outcome = isolation.run("distilbert", partial(with_peak, work))
            assert isinstance(outcome, Returned), outcome
            measured.append(outcome.value)
        (step, eager_peak), (cost, peak) = measured
        print(
            f"batch {batch}: {cost / step:.1f} eager steps of {step:.2f} CPU s beyond compiling; "
            f"{peak:.2f} GiB, {peak / eager_peak:.2f} times eager's {eager_peak:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
