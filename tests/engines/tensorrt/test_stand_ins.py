import os
import sys
import warnings
from importlib.util import find_spec

import pytest
import torch

from gradgauge.engines.tensorrt import TensorRTEngine, stand_ins
from gradgauge.errors import UsageError

installed = pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs torch-tensorrt-rtx")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU answers for itself")


def replaceable():
    queries = torch.cuda.current_device, torch.cuda.get_device_capability, torch.cuda.mem_get_info
    return *queries, os.path.isfile, warnings.showwarning, hasattr(torch._C, "_CudaDeviceProperties")


@installed
@without_gpu
def test_nothing_outlives_the_call_even_when_it_raises():
    before = replaceable()
    with pytest.raises(KeyError), stand_ins.torch_tensorrt() as library:
        assert torch.cuda.current_device() == 0
        assert not torch.cuda.is_available()
        raise KeyError
    assert replaceable() == before
    assert library.Device.to.__module__.startswith("torch_tensorrt")


@installed
@pytest.mark.cuda
def test_nothing_is_replaced_where_there_is_a_gpu():
    before = replaceable()
    with stand_ins.torch_tensorrt():
        assert replaceable() == before


@without_gpu
def test_the_engine_is_unavailable_without_a_gpu_and_says_why():
    assert "needs an NVIDIA GPU" in TensorRTEngine().unavailable(torch.device("cpu"))


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    with (
        pytest.raises(UsageError, match="pip install torch-tensorrt-rtx torch=="),
        TensorRTEngine().library(),
    ):
        pass


@installed
def test_a_setting_that_a_later_release_adds_reaches_its_decompositions(monkeypatch):
    with stand_ins.torch_tensorrt():
        from gradgauge.engines.tensorrt import library

        def later(
            enable_experimental_decompositions,
            decompose_attention=False,
            use_distributed_mode_trace=False,
            use_fp32_acc=False,
        ):
            return use_fp32_acc

        monkeypatch.setattr(library.lowering, "get_decompositions", later)
        assert library.decompositions(library.CompilationSettings(use_fp32_acc=True)) is True
