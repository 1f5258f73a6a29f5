"""Traces a case as it would run on a GPU, on a machine that need have none."""

import ctypes
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from gradgauge.base import compat
from gradgauge.base.objects import pytree
from gradgauge.base.util import machine
from gradgauge.case import prepared
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.catalog.sources import ScenarioSource

# Autograd asks a device for its stream, and without a GPU nobody answers for CUDA.
DEVICE_GUARD = """
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
using namespace c10::impl;
struct Built : at::CUDAHooksInterface {
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
extern "C" void answer_for_cuda(bool answers) {
  static FakeGuardImpl<c10::DeviceType::CUDA> guard;
  device_guard_impl_registry[size_t(c10::DeviceType::CUDA)].store(answers ? &guard : nullptr);
  void* hooks = const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks());
  answers ? new (hooks) Built : new (hooks) at::CUDAHooksInterface;
}
"""
GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)


@cache
def device_guard():
    home = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", "-xc++", "-"]
        command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", f"{folder}/guard.so"]
        subprocess.run(command, input=DEVICE_GUARD, text=True, check=True)
        return ctypes.CDLL(f"{folder}/guard.so")


@contextmanager
def fake_gpu():
    """Inside, fake CUDA tensors can be made and differentiated."""
    # The first backward of a process starts a thread for each device that it finds, and then forking fails.
    torch.ones((), requires_grad=True).backward()
    answer = (lambda _: None) if torch.cuda.is_available() else device_guard().answer_for_cuda
    answer(True)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        answer(False)


def whole_step(case):
    """The case's results and gradients as a function of all its tensors, and those tensors."""
    state = case.fn.state_dict(keep_vars=True) if isinstance(case.fn, nn.Module) else {}
    arguments = list(pytree.tensors(case.args))

    def step(*tensors):
        given = iter(tensors[len(state) :])
        args = pytree.map_tensors(lambda _: next(given), case.args)
        if state:
            result = torch.func.functional_call(case.fn, dict(zip(state, tensors, strict=False)), tuple(args))
        else:
            result = case.fn(*args)
        outputs = list(pytree.tensors(result))
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        if not (squares := [y.square().sum() for y in outputs if y.requires_grad and leaves]):
            return tuple(outputs)
        gradients = torch.autograd.grad(sum(squares), leaves, allow_unused=True)
        return *outputs, *(gradient for gradient in gradients if gradient is not None)

    return step, [*state.values(), *arguments]


def traced_on_gpu(fn, tensors, decompositions=None, stay_on_cpu=()):
    """A functional ATen graph, as an engine gets it."""
    with fake_gpu():
        mode = compat.new_fake_mode()
        with mode:
            fakes = [
                torch.empty(x.shape, dtype=x.dtype, device="cpu" if at in stay_on_cpu else GPU)
                for at, x in enumerate(tensors)
            ]
            fakes = [fake.requires_grad_(x.requires_grad) for fake, x in zip(fakes, tensors, strict=True)]
            graph = make_fx(fn, tracing_mode="fake", _allow_non_fake_inputs=True)(*fakes)
            with torch.no_grad():
                pure = torch.func.functionalize(graph)
                return make_fx(pure, decompositions, tracing_mode="fake")(*(x.detach() for x in fakes))


def moved_to_cpu(graph):
    """The same ops, CUDA's own included, with every tensor on the CPU, where constants can be folded."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def moved(value):
        if isinstance(value, torch.Tensor):
            with mode:
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
        return torch.device("cpu") if isinstance(value, torch.device) else value

    assert any(
        getattr(x, "is_cuda", False) for x in tree_leaves([n.meta.get("val") for n in graph.graph.nodes])
    )
    for node in graph.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        node.meta["val"] = tree_map(moved, node.meta.get("val"))
    graph.recompile()
    return graph


def _scores(query, key, bias, causal, scale):
    if bias is not None and (bias.stride(-1) != 1 or any(step % 4 for step in bias.stride()[:-1])):
        raise RuntimeError("attn_bias is not correctly aligned")
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5) + (0 if bias is None else bias)
    return scores.masked_fill(scores.new_ones(scores.shape).triu(1).bool(), -torch.inf) if causal else scores


def _attention(query, key, value, bias, gives_totals, dropout=0.0, causal=False, *, scale=None):
    if query.dtype is torch.float64:
        raise RuntimeError("no kernel found to launch")
    scores = _scores(query, key, bias, causal, scale)
    totals = scores.logsumexp(-1).nan_to_num(neginf=0)
    output = (scores - totals.unsqueeze(-1)).exp() @ value
    totals = nn.functional.pad(totals, (0, -totals.shape[-1] % 32), value=torch.inf)
    laid_out = output.transpose(1, 2).contiguous().transpose(1, 2)
    return laid_out, totals if gives_totals else totals[..., :0], torch.tensor(0), torch.tensor(0)


def _attention_backward(grad, query, key, value, bias, output, totals, *rest, scale=None):
    _, _, _, wanted, causal = (*rest, False)[:5]
    weights = (_scores(query, key, bias, causal, scale) - totals[..., : query.shape[-2], None]).exp()
    of_scores = torch._softmax_backward_data(grad @ value.mT, weights, -1, grad.dtype)
    scaled = of_scores * (scale or query.shape[-1] ** -0.5)
    gradients = scaled @ key, scaled.mT @ query, weights.mT @ grad
    of_bias = of_scores if wanted[3] else None
    return *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in gradients), of_bias


@contextmanager
def cuda_attention_on_cpu():
    """Gives CUDA's memory-efficient attention a CPU kernel that refuses what the real one refuses."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", _attention, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", _attention_backward, "CPU")
        yield


def attention_as_on_gpu(query, key, value, mask=None, causal=False):
    """What `scaled_dot_product_attention` calls on a GPU in float32. The CPU wheel lacks that choice."""
    if mask is not None:
        length = mask.shape[-1]
        mask = nn.functional.pad(mask, (0, -length % 16))[..., :length].expand(*query.shape[:-1], length)
    needs_totals = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, mask, needs_totals, 0.0, causal)[0]


TINY = {"atoms": 4, "width": 8, "layers": 1, "samples": 4, "features": 4, "depth": 2, "images": 1}
TINY |= {"pixels": 32, "length": 4, "points": 4, "rows": 2, "columns": 3}
_SCENARIOS = {name: Catalog().scenario(name) for name in Catalog().files("scenario")}
# One without sizes runs another's model.
SCENARIOS = [name for name, scenario in _SCENARIOS.items() if scenario.by_default and scenario.sizes]


def tiny_case(name, variant=None):
    scenario = Catalog().scenario(name)
    sizes = {key: TINY.get(key, size) for key, size in scenario.sizes["small"].items()}
    return ScenarioSource.of(scenario, "small", variant or next(iter(scenario.variants), None), sizes).load()


ON_VALUES = re.compile("out of (DATA )?(range|bounds)|between 0 and 1|p_in|number of ones in mask", re.I)


class ImitatedGpus:
    """Two GPUs, with the case on the second. Its tensors really stay on the CPU."""

    def __init__(self, monkeypatch):
        self.generators = [torch.Generator(), torch.Generator()]
        self.asserted = self._has_shown = False
        self._on_cpu = WeakIdKeyDictionary()
        answers = {
            "is_initialized": lambda: True,
            "device_count": lambda: 2,
            "memory_reserved": lambda _: 1,
            "synchronize": self.synchronize,
            "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in self.generators],
            "get_rng_state": lambda device: self._generator(device).get_state(),
            "set_rng_state": lambda state, device: self._generator(device).set_state(state),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        prepare = prepared.prepare
        monkeypatch.setattr(prepared, "prepare", lambda *given: replace(prepare(*given), device=SECOND_GPU))
        monkeypatch.setattr(machine, "environment", lambda device, home: {"device": device})

    def _generator(self, device):
        return self.generators[device if isinstance(device, int) else device.index or 0]

    def assert_that(self, holds):
        self.asserted |= not holds

    def synchronize(self, device=None):
        """A device-side assert shows only now, and then on every later call."""
        if self.asserted:
            self._has_shown = True
            raise RuntimeError("CUDA error: device-side assert triggered")

    def is_on_cpu(self, tensor):
        return tensor in self._on_cpu

    def asserting_kernels(self):
        """Inside, a kernel asserts where the CPU's raises on a value, unless it got copies for the CPU."""
        gpus = self

        class Kernels(compat.TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                # A generator's state is no float, and stays readable.
                if gpus._has_shown and any(x.is_floating_point() for x in pytree.tensors(args)):
                    gpus.synchronize()
                try:
                    made = op(*args, **(kwargs or {}))
                except (IndexError, RuntimeError) as error:
                    if ON_VALUES.search(str(error)) and not gpus.is_on_cpu(args[0]):
                        gpus.assert_that(False)
                        gpus.synchronize()
                    raise
                if op is torch.ops.aten.to.dtype_layout and kwargs.get("device"):
                    gpus._on_cpu[made] = True
                return made

        return Kernels()
