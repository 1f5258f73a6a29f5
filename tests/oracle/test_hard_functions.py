"""Each function must pass through a real compiler, and fail with a fault of 1% planted in it."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from planting import judged, leaf, swapped_for, tampering


@dataclass
class Pair:
    first: torch.Tensor
    rest: dict


def masked_logits():
    mask = torch.eye(5, dtype=torch.bool)
    return lambda x: x.masked_fill(mask, -torch.inf).log_softmax(-1), (leaf(5, 5),)


def fully_masked_row():
    bias = torch.zeros(3, 5).index_fill(0, torch.tensor([0]), torch.finfo(torch.float32).min)
    return lambda x: (x + bias).softmax(-1), (leaf(3, 5),)


def straight_through():
    return lambda x: (x + (x.round() - x).detach()).sin(), (leaf(9),)


def running_buffers():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Tanh()), (leaf(8, 3),)


def input_changed_in_place():
    return lambda x, scratch: x.sin() * scratch.add_(1).clone(), (leaf(4), torch.ones(4))


def complex_numbers():
    return lambda z: torch.fft.fft(z * z.conj().exp()), (leaf(6, dtype=torch.complex64),)


def sparse_gradient():
    table = nn.Embedding(10, 4, sparse=True)
    return lambda x, rows: table(rows) * x, (leaf(3, 4), torch.tensor([1, 7, 1]))


def tied_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model, (leaf(3, 4),)


def one_tensor_twice():
    x = leaf(5)
    return lambda a, b: a * b.sin(), (x, x)


def overlapping_views():
    base = leaf(8).exp()
    return lambda a, b: a * b.cos(), (base[:6], base[2:])


def overlapping_storages():
    table = torch.rand(8).numpy()
    return lambda x, a, b: x * a.add_(1).sum() * b, (
        leaf(6),
        torch.from_numpy(table[:6]),
        torch.from_numpy(table[2:]),
    )


def checkpointed():
    layer = nn.Linear(4, 4)
    return lambda x: checkpoint(lambda x: layer(x).sigmoid(), x, use_reentrant=False), (leaf(3, 4),)


def forward_mode():
    return lambda x: torch.func.jvp(lambda x: x.sin() * x, (x,), (torch.ones(4),)), (leaf(4),)


def nested_containers():
    def fn(x, pair):
        return Pair(x * pair.first, {"sums": [pair.rest["y"].sum() * x, None], "name": "n"})

    return fn, (leaf(3), Pair(leaf(3), {"y": leaf(2)}))


def python_counter():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    return Counting(), (leaf(3),)


def own_generator():
    generator = torch.Generator().manual_seed(1)
    return lambda x: x * torch.randn(40, generator=generator), (leaf(40),)


HARD = [
    masked_logits,
    fully_masked_row,
    straight_through,
    running_buffers,
    input_changed_in_place,
    complex_numbers,
    sparse_gradient,
    tied_weights,
    one_tensor_twice,
    overlapping_views,
    checkpointed,
    forward_mode,
    nested_containers,
    python_counter,
    own_generator,
]


def test_a_write_that_misses_an_overlapping_storage_is_caught():
    assert judged(*overlapping_storages(), "eager").verdict == "ok"
    assert judged(*overlapping_storages(), "aot_eager").verdict == "wrong"


@pytest.mark.parametrize("make", HARD)
def test_it_passes_through_a_real_compiler(make):
    cell = judged(*make(), "aot_eager")
    assert cell.verdict == "ok", cell.detail


@pytest.mark.parametrize("make", HARD)
def test_a_planted_fault_is_caught(make):
    assert judged(*make(), tampering(lambda g: g * 1.01)).verdict == "wrong"


def test_autocast_gets_the_rounding_of_its_lower_precision():
    def fn(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ w).tanh().float()

    args = leaf(8, 16), leaf(16, 16, scale=0.2)
    assert judged(fn, args, swapped_for(lambda x, w: (x @ w).tanh())).verdict == "ok"
    assert judged(fn, args, tampering(lambda g: g * 1.3)).verdict == "wrong"


def test_a_lost_change_to_an_input_is_wrong():
    fn, args = input_changed_in_place()
    cell = judged(fn, args, swapped_for(lambda x, scratch: x.sin() * (scratch + 1)))
    assert cell.verdict == "wrong"
    assert "scratch after the call" in cell.detail


def test_a_lost_update_of_a_buffer_is_wrong():
    def forgetful(model):
        model[0].momentum = 0.0
        return model

    cell = judged(*running_buffers(), forgetful)
    assert cell.verdict == "wrong"
    assert "0.running_" in cell.detail


def test_a_hook_that_a_backend_puts_on_a_weight_does_not_reach_the_reference():
    def hooking(model):
        model[2].bias.register_hook(lambda g: g * 1.001)
        return model

    assert "the gradient for 2.bias" in judged(*tied_weights(), hooking).detail


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x.detach() * 2, "no usable gradient"),
        (lambda x: (-x.abs()).sqrt(), "no usable gradient"),
        (lambda x: x.exp().add_(1), "eager raised RuntimeError"),
    ],
)
def test_where_eager_cannot_answer_the_cell_is_inconclusive(fn, reason):
    cell = judged(fn, (leaf(3),))
    assert cell.verdict == "inconclusive"
    assert reason in cell.detail


def test_rounding_is_measured_where_forward_mode_makes_zero_tensors():
    def cancelling(x, constant):
        return (x * 1e3 + x.sin() * constant) - x * 1e3

    args = leaf(8), torch.ones(8)
    cell = judged(cancelling, args, lambda fn: fn, "forward_mode")
    assert cell.verdict == "ok" and cell.evidence["smallest_error"] > 1e-3
