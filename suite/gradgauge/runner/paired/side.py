"""The process that runs one version: it judges the case, or times its step whenever it is asked.

The caller may be another release under another Python, so the two exchange lines of JSON. Add fields to them,
but never change one.
"""

import gc
import json
import os
import signal
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from gradgauge.errors import UsageError, summarise
from gradgauge.results import dumps
from gradgauge.runner import worker
from gradgauge.runner.catalog.sources import FileSource, ScenarioSource
from gradgauge.runner.isolation import Isolation
from gradgauge.runner.schedule import Schedule
from gradgauge.runner.specs import BackendSpec, CaseSpec, Pairing

_STEPS_IN_A_TURN, _SECONDS_IN_A_TURN = 3, 0.05
_GARBAGE, _GARBAGE_WHILE_STARTING = 10_000, 200_000


def _enter(request: Mapping[str, Any]) -> tuple[CaseSpec, BackendSpec]:
    """The version's own code comes before any installed copy of it, but never before the standard library."""
    os.chdir(request["folder"])
    library = os.path.dirname(sysconfig.get_path("stdlib"))
    standard = [entry for entry in sys.path if entry.startswith(library) and "-packages" not in entry]
    sys.path[:] = [*standard, *request["import_path"], *(each for each in sys.path if each not in standard)]
    del sys.argv[1:]  # a case file may parse them
    given = request["source"]
    source = (
        FileSource(Path(given["path"]), given["function"], given["typed"])
        if "path" in given
        else ScenarioSource(given["name"], given["call"])
    )
    return CaseSpec(source, request["device"]), BackendSpec(**request["backend"])


def _judge(request: Mapping[str, Any]) -> Iterator[Any]:
    pairing = Pairing(*_enter(request), tuple(request["probes"]), timed=False)
    yield dumps(Schedule(Isolation(request["timeout"]), 1).run([pairing]))


def _time(request: Mapping[str, Any]) -> Iterator[Any]:
    case, backend = _enter(request)
    gc.set_threshold(_GARBAGE_WHILE_STARTING)  # imports make many objects and little garbage
    import torch

    from gradgauge.runner.timed_step import TimedStep

    torch.set_num_threads(1)
    step = TimedStep.of(case.prepare(), backend.build())
    if request["core"] is not None:
        os.sched_setaffinity(0, {request["core"]})  # cores differ in speed, and in what else runs on them
    gc.freeze()
    gc.disable()
    while True:
        yield _turn(step)
        if gc.get_count()[0] > _GARBAGE:
            gc.collect(0)


def _turn(step: Callable[[], float]) -> float:
    """The median of a few steps, of which the first finds the caches as the other process left them."""
    durations = [step()]
    while len(durations) < _STEPS_IN_A_TURN and sum(durations) < _SECONDS_IN_A_TURN:
        durations.append(step())
    return median(durations)


def main(descriptor: int) -> None:
    """The first line is the request. That line and each later one get one reply."""
    worker.on_death_of_parent(signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    with socket.socket(fileno=descriptor) as caller, caller.makefile("rb") as lines:
        request = json.loads(lines.readline())
        values = {"judge": _judge, "time": _time}[request["task"]](request)
        while True:
            try:
                reply = {"value": next(values)}
            except UsageError as error:
                reply = {"error": str(error)}
            except Exception as error:
                reply = {"error": f"The step raised {summarise(error).rstrip('.')}."}
            caller.sendall(json.dumps(reply).encode() + b"\n")
            if not lines.readline():
                return


if __name__ == "__main__":
    main(int(sys.argv[1]))
