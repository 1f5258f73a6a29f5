"""Evidence from the profiler, for compiled code that offers no place to count its runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass
class KernelRuns:
    """Counts the profiler's events whose names start with one of `kernels`.

    Attributes:
        node: How the name ends of the autograd node that runs the compiled backward.
        nodes: How often that node ran.
    """

    kernels: tuple[str, ...]
    node: str
    forward: int = 0
    backward: int = 0
    nodes: int = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        with torch.autograd.profiler.profile(use_kineto=True) as profile:
            yield
        assert profile.kineto_results is not None
        events = [
            (event.name(), event.start_ns(), event.end_ns()) for event in profile.kineto_results.events()
        ]
        backwards = [(start, end) for name, start, end in events if name.endswith(self.node)]
        self.nodes += len(backwards)
        for name, start, _ in events:
            if name.startswith(self.kernels):
                in_backward = any(begin <= start <= end for begin, end in backwards)
                self.backward += in_backward
                self.forward += not in_backward
