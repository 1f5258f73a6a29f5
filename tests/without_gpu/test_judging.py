"""The judge, against imitations of what is different on CUDA."""

import pytest
import torch

import gradgauge
from fake_cuda import ImitatedGpus, attention_as_on_gpu, cuda_attention_on_cpu
from planting import judged, leaf, swapped_for, tampering


@pytest.fixture
def gpus(monkeypatch):
    return ImitatedGpus(monkeypatch)


@pytest.fixture
def keep_mask(gpus):
    """A dropout mask from the second GPU's generator."""

    def draw(like):
        return (torch.rand(like.shape, generator=gpus.generators[1]) > 0.5).to(like.dtype)

    with torch.library._scoped_library("imitated", "DEF") as library:
        library.define("keep_mask(Tensor like) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
        library.impl("keep_mask", draw, "CPU")
        yield lambda x: torch.ops.imitated.keep_mask(x.detach())


def test_dropout_on_the_second_gpu_is_ok_under_a_backend_that_draws_its_own_numbers(keep_mask):
    other_draws = swapped_for(lambda x: x.sin() * keep_mask(x).flip(0))
    cell = judged(lambda x: x.sin() * keep_mask(x), (leaf(40),), other_draws)
    assert cell.verdict == "ok", cell.detail


@pytest.mark.cuda
def test_dropout_on_a_real_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
    results = gradgauge.check(
        model, (leaf(5, 8),), backends="inductor", probes="first_order", device="cuda:1"
    )
    assert results.cells[0].verdict == "ok", results.cells[0].detail


MASK = torch.zeros(5, 5).masked_fill(torch.eye(5).bool(), -torch.inf)


def attend(query, key, offset=0):
    """An offset to the keys cancels, and leaves a rounding error that only replays can excuse."""
    return attention_as_on_gpu(query, key + offset, key, MASK)


def test_replays_of_masked_attention_run_on_cudas_kernel():
    args, rounding = (leaf(1, 2, 5, 8), leaf(1, 2, 5, 8)), lambda query, key: attend(query, key, 3000)
    with cuda_attention_on_cpu():
        honest = judged(rounding, args, swapped_for(attend))
        faulty = judged(rounding, args, tampering(torch.neg, argument=1))
    assert (honest.verdict, faulty.verdict) == ("ok", "wrong"), honest.detail


def test_gradgauge_compile_checks_masked_attention_on_cudas_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_CACHE_DIR", str(tmp_path))
    args = leaf(1, 2, 5, 8), leaf(1, 2, 5, 8)
    with cuda_attention_on_cpu():
        compiled = gradgauge.compile(attend, engine="eager")
        got, expected = (torch.autograd.grad(fn(*args).square().sum(), args) for fn in (compiled, attend))
    torch.testing.assert_close(got, expected)
    assert compiled.stats.backward_runs == 1
