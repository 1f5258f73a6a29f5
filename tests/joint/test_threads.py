"""No other thread loses work to a trace or to the backstop, or meets one of their stand-ins."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.jit._script import script as jit_script  # torch 2.16 has it only here

from gradgauge.joint import compile

pytestmark = pytest.mark.filterwarnings("error:gradgauge")
SHIFT, LOG = torch.zeros(()), []


class Net(nn.Module):
    gain = torch.ones(())

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), jit_script(nn.Dropout()), jit_script(nn.Linear(4, 4))
        )
        self.bias, self.calls, self.batches = nn.Parameter(torch.zeros(())), 0, []

    def forward(self, x):
        self.calls += 1
        LOG.append(x.shape[1])
        return (self.body(x) * self.gain + SHIFT).mean() + self.bias


@contextmanager
def beside(turn):
    """Another thread takes its turn again and again."""
    stop, interval = threading.Event(), sys.getswitchinterval()

    def work():
        while not stop.wait(0.001):
            turn()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        sys.setswitchinterval(1e-4)
        try:
            yield
        finally:
            sys.setswitchinterval(interval)
            stop.set()
        running.result()


def test_two_threads_train_beside_a_data_thread_and_lose_nothing():
    model, drawn = Net(), []
    compiled, real = compile(model, "eager"), (model.bias, Net.gain, SHIFT, model.body[3].weight.data_ptr())
    LOG.clear()

    def load():
        drawn.append((random.random(), torch.rand((), dtype=torch.float64).item()))
        model.batches.append(None)
        assert all(x is y for x, y in zip((model.bias, Net.gain, SHIFT), real, strict=False))
        assert model.body[3].weight.data_ptr() == real[3] and type(model.calls) is int

    def train(_):
        for _ in range(25):
            compiled(torch.randn(5, 4)).backward()

    with beside(load), ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    counts = (
        model.bias.grad,
        model.calls,
        model.body[1].num_batches_tracked,
        len(LOG),
        compiled.stats.forward_runs,
    )
    assert counts == (50,) * 5 and compiled.stats.verified
    assert len(model.batches) == len(drawn) == len({x for pair in drawn for x in pair}) / 2 > 10


def test_beside_a_thread_random_ops_draw_eagers_numbers(agrees):
    with beside(lambda: None):
        agrees(nn.Sequential(nn.Linear(3, 3), nn.Dropout()), *[(torch.randn(4, 3),)] * 9)


def test_an_assignment_to_a_class_runs_in_eager_beside_a_thread(in_eager):
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            Counted.calls += 1
            return x * Counted.calls

    with beside(lambda: None):
        assert (
            in_eager(compile(Counted(), "eager"), torch.ones(()), because="Counted.calls")
            == Counted.calls
            == 1
        )


def test_a_branch_after_a_draw_runs_in_eager_beside_another_thread(in_eager):
    def fn(x):
        return x + torch.rand(()) if x.sum() > 0 else x

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: done.wait())
        try:
            in_eager(compile(fn, "eager"), torch.ones(2), because="draws random numbers and branches")
        finally:
            done.set()


class Pair(NamedTuple):
    value: torch.Tensor
    shape: tuple = (0, 0)


@dataclass
class Record:
    value: torch.Tensor
    notes: list = field(default_factory=list)


@pytest.mark.parametrize("kind", [Pair, Record])
def test_a_named_tuple_or_a_dataclass_is_compiled_beside_a_pool(kind):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert compile(lambda x: kind(x + 1).value, "eager", fullgraph=True)(torch.ones(())) == 2


def test_each_thread_reads_its_own_thread_local():
    local, x, seen = threading.local(), torch.ones(()), []
    compiled = compile(lambda x: x * local.scale * local.weight, "eager", fullgraph=True)

    def call(scale):
        local.scale, local.weight = scale, torch.tensor(scale)
        seen.append(compiled(x))

    call(2.0)
    for scale in (3.0, 4.0):
        (thread := threading.Thread(target=call, args=(scale,))).start()
        thread.join()
        seen.append(compiled(x))
    assert seen == [4, 9, 4, 16, 4]
