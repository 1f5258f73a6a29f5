"""Random generators of one thread's own. Other threads draw from the global ones."""

import copy
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat import TorchDispatchMode
from gradgauge.base.objects import pytree
from gradgauge.base.objects.threads import on_this_thread, others_run_user_code

_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]
# torch's own functions, which stay what they are while a thread has stand-ins for them.
_CPU = torch.default_generator
_GET_GPU, _SET_GPU = torch.cuda.get_rng_state, torch.cuda.set_rng_state


def host_state(python: Any = _PYTHON, numpy: Any = _NUMPY) -> tuple[Any, Any]:
    """Of Python's and NumPy's generators."""
    return python.getstate(), numpy.get_state(legacy=False)


def is_same_state(first: tuple[Any, Any], second: tuple[Any, Any]) -> bool:
    pairs = zip(compat.leaves(first[1]), compat.leaves(second[1]), strict=True)
    return first[0] == second[0] and all(np.array_equal(*pair) for pair in pairs)


def _gpu(device: Any = "cuda") -> int:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


class Generators:
    """Copies of every global generator, as it is now."""

    def __init__(self) -> None:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        self.python, self.numpy, self.cpu = copy.deepcopy(_PYTHON), copy.deepcopy(_NUMPY), torch.Generator()
        self.start = host_state(self.python, self.numpy)
        self._torch_start = _CPU.get_state(), {gpu: _GET_GPU(gpu) for gpu in gpus}
        self.rewind()

    def rewind(self) -> None:
        self.python.setstate(self.start[0])
        self.numpy.set_state(self.start[1])
        self.cpu.set_state(self._torch_start[0])
        self.gpus, self.has_drawn = dict(self._torch_start[1]), False

    def seed(self, seed: int) -> None:
        self.python.seed(seed)
        self.numpy.seed(seed % 2**32)
        self._seed_torch(seed)

    def _seed_torch(self, seed: int) -> torch.Generator:
        self._seed_gpus(seed, list(self.gpus))
        return self.cpu.manual_seed(int(seed))

    def _seed_gpus(self, seed: int, gpus: list[int]) -> None:
        for gpu in gpus:
            self.gpus[gpu] = torch.Generator(f"cuda:{gpu}").manual_seed(int(seed)).get_state()

    def _set_gpu(self, new_state: Tensor, device: Any = "cuda") -> None:
        self.gpus[_gpu(device)] = new_state.clone()

    def stand_ins(self) -> dict[tuple[Any, str], Callable[..., Any]]:
        """For each function that uses a global generator, by its module and name, one that uses these."""
        found = {
            (module, name): getattr(own, name)
            for module, shared, own in ((random, _PYTHON, self.python), (np.random, _NUMPY, self.numpy))
            for name, function in vars(module).items()
            if getattr(function, "__self__", None) is shared or name == "seed"
        }
        of_torch = {
            "get_rng_state": self.cpu.get_state,
            "set_rng_state": lambda new_state: self.cpu.set_state(new_state),
            "manual_seed": self._seed_torch,
            "initial_seed": self.cpu.initial_seed,
            "seed": self.cpu.seed,
        }
        of_cuda = {
            "get_rng_state": lambda device="cuda": self.gpus[_gpu(device)].clone(),
            "set_rng_state": self._set_gpu,
            "manual_seed": lambda seed: self._seed_gpus(seed, [_gpu()] if self.gpus else []),
            "manual_seed_all": lambda seed: self._seed_gpus(seed, list(self.gpus)),
        }
        for module, own in ((torch, of_torch), (torch.random, of_torch), (torch.cuda, of_cuda)):
            found |= {(module, name): function for name, function in own.items()}
        return found


class DrawingFrom(TorchDispatchMode):
    """Makes each op that would draw from a global generator of torch draw from these."""

    def __init__(self, generators: Generators) -> None:
        super().__init__()
        self._own = generators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, own = kwargs or {}, self._own
        is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        if not (is_seeded or op.namespace not in ("aten", "prim", "prims", "profiler")):
            return op(*args, **kwargs)
        own.has_drawn |= is_seeded and "attention" not in op.name()
        tensors = pytree.tensors((args, kwargs))
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        if device.type == "cuda":
            return self._on_gpu(_gpu(device), partial(op, *args, **kwargs))
        names = [argument.name for argument in compat.schema(op).arguments]
        if "generator" in names:
            is_given = names.index("generator") < len(args) or kwargs.get("generator") is not None
            with compat.no_function_modes():  # which TorchScript has not left, as Python's calls have
                return op(*args, **(kwargs if is_given else {**kwargs, "generator": own.cpu}))
        if types or device.type != "cpu":
            return op(*args, **kwargs)
        with self:  # such as `rand_like` or a custom op, whose kernel calls an op that takes a generator
            return compat.run_cpu_kernel(op, args, kwargs)

    def _on_gpu(self, gpu: int, run: Callable[[], Any]) -> Any:
        """Fused kernels take no generator, so the global one is borrowed for as long as the launch takes."""
        shared, before = _GET_GPU(gpu), self._own.gpus[gpu]
        _SET_GPU(before, gpu)
        try:
            return run()
        finally:
            self._own.gpus[gpu] = _GET_GPU(gpu)
            self._own.has_drawn |= not torch.equal(before, self._own.gpus[gpu])
            _SET_GPU(shared, gpu)


_thread = threading.local()


@contextmanager
def unshared() -> Iterator[None]:
    """Beside other threads, this one reads, seeds and rewinds copies of the global generators.

    Rewinding the real ones would make the others draw the same numbers twice.
    """
    if getattr(_thread, "own", None) or not others_run_user_code():
        yield
        return
    _thread.own = Generators()
    try:
        with on_this_thread(_thread.own.stand_ins()):
            yield
    finally:
        _thread.own = None


def drawing() -> AbstractContextManager[object]:
    """Ops draw from the generators that `torch.get_rng_state` shows."""
    return DrawingFrom(own) if (own := getattr(_thread, "own", None)) else nullcontext()


@contextmanager
def same_draws(tensors: Iterable[Tensor]) -> Iterator[None]:
    """The block leaves the random generators of these tensors' devices as it found them."""
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with unshared(), torch.random.fork_rng(gpus), drawing():
        yield
