import os

import pytest
import torch

from gradgauge.base.util import machine

_CORES = machine.cores()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _own_cores(request):
    """Or each command would start a server for every core, and wait for the other workers' timings."""
    if hasattr(os, "sched_setaffinity") and (worker := getattr(request.config, "workerinput", None)):
        share = _CORES[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]]
        os.sched_setaffinity(0, _CORES if request.node.get_closest_marker("all_cores") else share or _CORES)
