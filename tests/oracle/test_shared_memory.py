"""Copies of a NumPy array and a tensor share no memory, so a frozen read of one could pass."""

import numpy as np
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.errors import UsageError


class Scaled(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.linear, self.array, self.write = nn.Linear(2, 2), np.ones(2, np.float32), write
        self.register_buffer("tensor", torch.from_numpy(self.array))

    def forward(self, x):
        self.write(self)
        return self.linear(x) * float(self.array[0]) * self.tensor[1].clone()


def check(model, *args, **options):
    return gradgauge.check(
        model, (torch.ones(3, 2), *args), backends="jit_trace", probes="first_order", **options
    )


@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize(
    "write",
    [lambda m: m.tensor.add_(1), lambda m: m.tensor.data.add_(1), lambda m: m.array.fill(2)],
    ids=["tensor", "data", "array"],
)
def test_a_write_to_shared_memory_is_refused_and_changes_nothing(write, isolate):
    model = Scaled(write)
    with pytest.raises(UsageError, match="writes to memory that a NumPy array shares"):
        check(model, isolate=isolate)
    assert model.array.tolist() == [1, 1]


def test_arguments_that_share_memory_are_refused_too():
    array = np.ones(2, np.float32)
    with pytest.raises(UsageError, match="writes to memory that a NumPy array shares"):
        check(lambda x, t, a: x * t.add_(1) * float(a[0]), torch.from_numpy(array), array)


def test_shared_memory_that_is_only_read_is_judged():
    assert [cell.verdict for cell in check(Scaled(lambda m: None), isolate=False).cells] == ["ok"]
