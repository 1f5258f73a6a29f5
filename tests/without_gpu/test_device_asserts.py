"""A device-side assert ends all work in its process. The judge must cause none, and blame none wrongly."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradgauge
from fake_cuda import ImitatedGpus
from planting import judged, leaf, swapped_for, tampering


@pytest.fixture
def gpus(monkeypatch):
    gpus = ImitatedGpus(monkeypatch)
    with gpus.asserting_kernels():
        yield gpus


def messages(x, edges):
    return x.index_select(0, edges).sin()


def probabilities(*values):
    return torch.tensor(values, requires_grad=True)


def drawn(p):
    return p * torch.bernoulli(p.detach(), generator=torch.default_generator)


# Each has an invented input that is out of range: fewer rows than the indices reach, or the other sign.
CASES = {
    "indices": lambda: (messages, (leaf(5, 3), torch.tensor([4, 0, 3]))),
    "indices from floats": lambda: (lambda x: messages(x, x.long()), (probabilities(1.5, 0.5, 2.5),)),
    "probabilities": lambda: (functional.binary_cross_entropy, (probabilities(0.2, 0.7), torch.ones(2))),
    "a draw from a named generator": lambda: (drawn, (probabilities(0.9, 0.8, 0.95),)),
    "a mask": lambda: (
        lambda x, mask: torch.zeros(4).masked_scatter_(mask, x),
        (leaf(3), torch.tensor([True, True, False, True])),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_no_invented_input_reaches_the_gpu_out_of_range(gpus, name):
    cell = judged(*CASES[name](), probe="reshape")
    assert (gpus.asserted, cell.verdict) == (False, "ok"), cell.detail


def test_the_judges_own_nudges_stay_off_the_gpu_where_they_leave_the_range(gpus):
    """It looks for a kink near the values, and a probability of 1 has no room."""
    args = probabilities(1.0, 0.3), probabilities(1.0, 0.0)
    cell = judged(functional.binary_cross_entropy, args, tampering(torch.neg))
    assert (gpus.asserted, cell.verdict) == (False, "wrong"), cell.detail


def test_jittered_values_that_eager_refuses_do_not_reach_the_backend(gpus):
    """Flipped ReLUs widen the allowance, so a small fault is sought again at jittered values."""

    def fn(first, rest, x, target):
        for weight in (first, *rest):
            x = (x @ weight).relu()
        return x * functional.binary_cross_entropy(torch.full_like(target, 0.5), target)

    args = leaf(128, 128, scale=0.125), torch.randn(12, 128, 128) / 8, torch.randn(1024, 128), torch.ones(20)
    cell = judged(fn, args, tampering(lambda gradient: gradient * 1.001), "state")
    assert not gpus.asserted, cell.detail


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.earlier, self.generator = [], torch.Generator()

    def forward(self, x):
        self.earlier.append(None)
        return x * len(self.earlier) * torch.rand(x.shape, generator=self.generator)


def test_a_rehearsal_leaves_the_model_as_it_was(gpus):
    cell = judged(Remembering(), (leaf(5),), probe="reshape")
    assert (cell.verdict, cell.notes) == ("ok", ()), cell.detail


def test_an_op_that_refuses_cpu_tensors_is_still_judged_at_new_sizes(gpus):
    def on_gpu_only(index):
        if gpus.is_on_cpu(index):
            raise ValueError("index must be a CUDA tensor")
        return index.float()

    def fn(x, index):
        return x * torch.ops.imitated.weights(index)

    with torch.library._scoped_library("imitated", "DEF") as library:
        library.define("weights(Tensor index) -> Tensor")
        library.impl("weights", on_gpu_only, "CPU")
        stale = swapped_for(lambda x, index: fn(x, index) * (len(x) == 5))
        assert judged(fn, (leaf(5), torch.arange(5)), stale, "reshape").verdict == "wrong"


@pytest.fixture
def asserting(gpus, monkeypatch):
    """Makes a `sin` that asserts, where no rehearsal sees it, on those calls for which `when` holds."""
    # By way of torch, because each copy of a case has its own closures.
    monkeypatch.setattr(torch, "assert_on_gpu", gpus.assert_that, raising=False)
    return lambda when: lambda x: (x.sin(), torch.assert_on_gpu(not when(x)))[0]


@pytest.mark.parametrize(("probe", "scale"), [("reshape", 1), ("first_order", 1.001)])
def test_an_assert_outside_the_backend_is_no_verdict_on_it(gpus, asserting, probe, scale):
    """Under `reshape` eager meets it on new values, and under `first_order` the replay in float64 does."""
    fn = asserting(lambda x: x.dtype is torch.float64 or x.min() < 0)
    cell = judged(fn, (torch.rand(5, requires_grad=True),), swapped_for(lambda x: x.sin() * scale), probe)
    assert (gpus.asserted, cell.verdict) == (True, "inconclusive"), cell.detail
    assert "device-side assert" in cell.detail


def test_an_assert_in_a_backend_is_its_own_error_and_not_the_next_backends(asserting):
    backends = [swapped_for(asserting(lambda _: True)), "eager"]
    args = (leaf(5),)
    results = gradgauge.check(torch.sin, args, backends=backends, probes="first_order", isolate=False)
    cells = *results.cells, judged(torch.sin, args)
    assert [cell.verdict for cell in cells] == ["error", "inconclusive", "inconclusive"]
    assert all("on the CPU" in cell.detail for cell in cells[1:])


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["indices", "indices from floats", "probabilities"])
def test_reshape_causes_no_assert_on_a_real_gpu(name):
    (cell,) = gradgauge.check(*CASES[name](), backends="aot_eager", probes="reshape", device="cuda").cells
    assert cell.verdict == "ok", cell.detail
