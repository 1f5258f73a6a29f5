"""Running jobs in the caller's own process, and leaving it as it was found."""

import random
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from gradgauge.base.util.devices import require_usable
from gradgauge.errors import UsageError
from gradgauge.runner.worker import Failed, Outcome, Refused, Returned


class InProcess:
    """There is no time limit, and a crash takes the caller with it."""

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        with (
            ExitStack() as stack,
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            stack.enter_context(torch.random.fork_rng(list(gpus)))
            warnings.simplefilter("ignore")  # the caller's filter could turn a warning into a verdict
            try:
                for gpu in filter(torch.cuda.memory_reserved, gpus):  # any other would get a context
                    require_usable(torch.device("cuda", gpu))
                return Returned(job())
            except UsageError as error:
                return Refused(str(error))
            except Exception as error:
                return Failed.by(error)

    def stop(self) -> None:
        pass
