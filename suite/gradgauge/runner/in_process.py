"""Running jobs in the caller's own process, and leaving it as it was found."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gradgauge.base.util.devices import require_usable
from gradgauge.base.util.seeding import kept_generators
from gradgauge.errors import UsageError
from gradgauge.runner.worker import Failed, Outcome, Refused, Returned


class InProcess:
    """There is no time limit, and a crash takes the caller with it."""

    def run(self, title: str, job: Callable[[], Any]) -> Outcome:
        with kept_generators(), torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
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
