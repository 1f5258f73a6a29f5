"""Running jobs in the caller's own process, and leaving it as it was found."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gradgauge.errors import UsageError
from gradgauge.runner.worker import Failed, Outcome, Refused, Returned


@contextmanager
def _borrowed_random_state() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class InProcess:
    """There is no time limit, and a crash takes the caller with it."""

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        with (
            _borrowed_random_state(),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter(
                "ignore"
            )  # a caller's filter could turn a compiler's warning into a verdict
            try:
                return Returned(job())
            except UsageError as error:
                return Refused(str(error))
            except Exception as error:
                return Failed.by(error)

    def stop(self) -> None:
        pass
