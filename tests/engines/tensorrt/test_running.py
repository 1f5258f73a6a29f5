"""What reaches Torch-TensorRT's runtime, and on which cards it may run."""

from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fake_cuda import fake_gpu
from gradgauge.base import compat
from gradgauge.engines.tensorrt import TensorRTEngine
from gradgauge.engines.tensorrt.engine import internals

pytestmark = pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs torch-tensorrt-rtx")


@pytest.fixture
def runtime(monkeypatch):
    """Runs a plan for `x * scale`, and gives the runtime's inputs and the GPU that was current."""
    engine, current, calls = TensorRTEngine(), [None], []
    graph = make_fx(lambda x, scale: (x * scale,), tracing_mode="fake")(torch.ones(4), torch.ones(()))
    _, _, (plan,) = engine.plan_all(graph)

    @contextmanager
    def device(gpu):
        current.append(gpu)
        yield
        current.pop()

    def module(*inputs):
        calls.append((inputs, current[-1]))
        return inputs[0]

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(internals(), "load", lambda plan: module)
    monkeypatch.setattr(TensorRTEngine, "unavailable", lambda self, device: None)
    run = engine.open(plan)
    return lambda *inputs: (run(list(inputs)), calls[-1])[1]


@pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor")
def test_a_0d_cpu_tensor_moves_to_the_engines_gpu_which_is_current_on_every_run(runtime):
    second = torch.device("cuda", 1)
    with fake_gpu(), compat.FakeTensorMode():
        for _ in range(2):
            inputs, current = runtime(torch.ones(4, device=second), torch.ones(()))
            assert [*(x.device for x in inputs), current] == [second] * 3


def test_a_misaligned_view_is_copied_and_an_aligned_tensor_is_not(runtime):
    memory = torch.arange(200.0)
    start = -memory.data_ptr() % 256 // 4
    for offset in (0, 1, 16):
        view = memory[start + offset :][:4]
        (x, _), _ = runtime(view, torch.ones(()))
        assert torch.equal(x, view)
        assert (x.data_ptr() != view.data_ptr()) == bool(offset)


@pytest.mark.parametrize(
    ("card", "capability", "runs"),
    [("H100", (9, 0), False), ("A100", (8, 0), False), ("B200", (10, 0), False), ("RTX 4090", (8, 9), True)],
)
def test_tensorrt_for_rtx_names_the_other_extra_on_a_card_that_it_lacks(monkeypatch, card, capability, runs):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: card)
    reason = TensorRTEngine().unavailable(torch.device("cuda"))
    assert reason is None if runs else card in reason and "pip install torch-tensorrt torch==" in reason
