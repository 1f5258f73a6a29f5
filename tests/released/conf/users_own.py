import torch

from gradgauge.backends.base import Backend, Compiled, Evidence
from gradgauge.scenarios.figure import Figure


def case(width, depth):
    layers = [torch.nn.Linear(width, width) for _ in range(depth)]
    return torch.nn.Sequential(*layers, torch.nn.Tanh()), (torch.randn(4, width, requires_grad=True),)


class Counted(Compiled):
    def __init__(self, graph, factor):
        self.runs = 0

        def run(*args):
            self.runs += 1
            result = graph(*args)
            return result.detach() + factor * (result - result.detach())

        super().__init__(run)

    def evidence(self):
        return Evidence(forward=self.runs)


class SymbolicTrace(Backend):
    def __init__(self, factor=1.0):
        self.factor = factor

    def compile(self, fn, args, kwargs):
        return Counted(torch.fx.symbolic_trace(fn), self.factor)


def width_of(prepared, backend):
    model, (x,) = prepared.original.copy().fn, prepared.inputs.args
    with backend.switches():
        columns = backend.compile(model, (x,), {}).fn(x).shape[1]
    yield Figure("width", columns, "columns", f"On {prepared.device} the result has {columns} columns.")
