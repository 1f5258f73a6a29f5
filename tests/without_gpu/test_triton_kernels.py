"""Inductor writes Triton kernels for graphs traced on fake CUDA tensors, and they compile for an H100."""

from contextlib import ExitStack
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from fake_cuda import SCENARIOS, fake_gpu, tiny_case, traced_on_gpu, whole_step
from gradgauge.engines.inductor import InductorEngine

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton, which torch's CPU wheel lacks")

H100 = SimpleNamespace(name="H100", gcnArchName="", major=9, minor=0, multi_processor_count=132, warp_size=32)
vars(H100).update(regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, total_memory=80 << 30)


@pytest.fixture
def binaries(monkeypatch):
    """Answers Inductor's questions about the card, and collects each kernel in place of loading it."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor.codecache import PyCodeCache

    found = []

    def compiled(self, name, source, device_str="cuda"):
        kernel = getattr(PyCodeCache.load(source), name)
        found.append(kernel._precompile_config(kernel.configs[0]).kernel.asm)
        return kernel

    answers = {
        "torch.cuda.get_device_properties": lambda *_: H100,
        "torch.cuda.get_device_capability": lambda *_: (9, 0),
        "torch.cuda.current_device": lambda: 0,
        "torch._C._cuda_getCurrentRawStream": lambda _: 0,
        "torch._inductor.scheduler.has_triton": lambda: True,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": lambda: None,
        "torch.utils._triton.triton_hash_with_backend": lambda: "sm_90",
        "torch._inductor.async_compile.AsyncCompile.triton": compiled,
    }
    monkeypatch.setattr(CudaInterface, "get_device_properties", lambda *_: H100)
    monkeypatch.setattr(CudaInterface, "get_compute_capability", lambda *_: 90)
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, answer, create=True))
        yield found


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenarios_kernels_compile_for_sm_90(binaries, name):
    # Folding constants and the static launcher both need a real card.
    off = dict.fromkeys(("joint_graph_constant_folding", "use_static_cuda_launcher"), False)
    engine = InductorEngine(compile_threads=1, **off)
    step, tensors = whole_step(tiny_case(name))
    graph = traced_on_gpu(step, tensors, engine.decompositions())
    with fake_gpu():
        engine.build(graph, [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")])
    assert binaries
    assert all(binary["cubin"] and ".target sm_90" in binary["ptx"] for binary in binaries)
