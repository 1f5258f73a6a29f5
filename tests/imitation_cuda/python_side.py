"""The part of `torch.cuda` that the CPU wheel lacks, and the kernels that round as a GPU's do."""

import os
import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

cuda, own, aten = torch.cuda, torch.ops.imitation, torch.ops.aten
NAME = "an imitation, not a GPU"
state = SimpleNamespace(process=None, waits=0, is_capturing=False, stream=0)


def initialise():
    if state.process is None:
        state.process, cuda.default_generators, cuda._initialized = os.getpid(), (own.generator(),), True
        for call, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
            call()
    if state.process != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def initialising(answer):
    def call(*_, **__):
        initialise()
        return answer()

    return call


def wait():
    state.waits += 1


@contextmanager
def side_stream():
    before, state.stream = state.stream, 1
    try:
        yield
    finally:
        state.stream = before


@contextmanager
def capturing():
    """Raises if the block did what `torch.cuda.graph` could not capture."""
    before, state.is_capturing = own.host_reads() + state.waits, True
    try:
        with side_stream():
            yield
    finally:
        state.is_capturing = False
    if count := own.host_reads() + state.waits - before:
        raise RuntimeError(f"{count} copies to the host or synchronisations during a capture")


properties = SimpleNamespace(
    name=NAME,
    major=9,
    minor=0,
    total_memory=2**36,
    multi_processor_count=1,
    memory_clock_rate=1,
    memory_bus_width=1,
    clock_rate=1,
    gcnArchName="",
)
ANSWERS = {
    "current_device": lambda: 0,
    "set_device": lambda: None,
    "synchronize": wait,
    "current_stream": lambda: torch.Stream(stream_id=state.stream, device_index=0, device_type=1),
    "get_device_name": lambda: NAME,
    "get_device_properties": lambda: properties,
    "get_device_capability": lambda: (properties.major, properties.minor),
    "is_bf16_supported": lambda: True,
    "memory_allocated": own.allocated,
    "memory_reserved": own.allocated,
    "max_memory_allocated": own.most_allocated,
    "reset_peak_memory_stats": own.reset_most_allocated,
    "mem_get_info": lambda: (properties.total_memory - own.allocated(), properties.total_memory),
}
WITHOUT_INITIALISING = {
    "_lazy_init": initialise,
    "is_available": lambda: True,
    "_is_compiled": lambda: True,
    "device_count": lambda: 1,
    "is_initialized": lambda: state.process == os.getpid(),
    "is_current_stream_capturing": lambda: state.is_capturing,
    "_exchange_device": lambda _: 0,
    "_maybe_exchange_device": lambda _: 0,
}
for name, function in ({name: initialising(x) for name, x in ANSWERS.items()} | WITHOUT_INITIALISING).items():
    for module in (cuda, cuda.random):
        setattr(module, name, function)
torch._C._cuda_getCurrentRawStream = lambda _: 0
torch._C._jit_override_can_fuse_on_gpu(False)


def moved(storage, device):
    """torch moves a storage through the CUDA runtime."""
    content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return content.to(device, copy=True).untyped_storage()


def unpickled(host, dtype):
    return torch.storage.TypedStorage(
        wrap_storage=moved(host._untyped_storage, "cuda"), dtype=dtype, _internal=True
    )


def pickled(storage, plain=torch.storage.TypedStorage.__reduce__):
    if not (untyped := storage._untyped_storage).is_cuda:
        return plain(storage)
    host = torch.storage.TypedStorage(wrap_storage=untyped.cpu(), dtype=torch.uint8, _internal=True)
    return unpickled, (host, storage.dtype)


torch.UntypedStorage.cpu = lambda storage: moved(storage, "cpu") if storage.is_cuda else storage
torch.UntypedStorage.clone = lambda storage: moved(storage, storage.device)
torch.storage.TypedStorage.__reduce__ = pickled
torch.serialization.register_package(
    1, lambda _: None, lambda storage, place: moved(storage, "cuda") if place.startswith("cuda") else None
)


def as_tf32(tensor):
    """Ten bits of mantissa."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.clone().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def product(op, operands, is_on, *args, **kwargs):
    """It runs through `out`, whose kernel is still the plain one."""
    given = [as_tf32(x) if place in operands and is_on() else x for place, x in enumerate(args)]
    return op.out(*given, **kwargs, out=args[operands[0]].new_empty(0))


def convolution(op, operands, *args):
    """On the CPU, since a GPU would choose kernels that only it has."""
    rounds = torch.backends.cudnn.allow_tf32
    given = [as_tf32(x) if place < operands and rounds else x for place, x in enumerate(args)]
    return tree_map_only(
        torch.Tensor, torch.Tensor.cuda, op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, given))
    )


def index_add(x, dim, index, source, *, alpha=1, in_place=False):
    """Atomic additions come in any order."""
    if index.dim() and source.dim() and not torch.are_deterministic_algorithms_enabled():
        order = torch.from_numpy(np.random.default_rng().permutation(len(index))).to(index.device)
        index, source = index[order], source.index_select(dim, order)
    return aten.index_add.out(x, dim, index, source, alpha=alpha, out=x if in_place else x.new_empty(0))


def products_use_tf32():
    return torch.backends.cuda.matmul.allow_tf32


KERNELS = {
    "mm": partial(product, aten.mm, (0, 1), products_use_tf32),
    "bmm": partial(product, aten.bmm, (0, 1), products_use_tf32),
    "addmm": partial(product, aten.addmm, (1, 2), products_use_tf32),
    "convolution": partial(convolution, aten.convolution, 2),
    "convolution_backward": partial(convolution, aten.convolution_backward, 3),
    "_efficientzerotensor": torch.zeros,  # the CPU's has no memory to move
    "histc": lambda x, *bins: torch.histc(x.cpu().double(), *bins).to(x),  # only a GPU counts integers
    "index_add": index_add,
    "index_add_": partial(index_add, in_place=True),
}
kernels = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is replaced
    for name, kernel in KERNELS.items():
        kernels.impl(name, kernel, "CUDA", allow_override=True)

# This code stands for torch's own. As a user's, its process id and random orders would send a call to eager.
__name__ = cuda.__name__
