"""What differs between the CPU and CUDA."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from typing import Any

import torch

from gradgauge.errors import UsageError

_PRODUCTS = re.compile(
    r"aten::((add|b|badd|addb|_grouped_)?b?m[mv]|dot|\w*(convolution|conv2d|attention|rnn_layer)\w*)"
)


def resolve_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise UsageError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"torch {torch.__version__} finds no device {name!r} on this machine. Use cpu or auto."
        )
    return torch.device(name)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def sticky_error(device: torch.device) -> Exception | None:
    """After a device-side assert, every CUDA call of the process fails, whoever makes it."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return error
    return None


def require_usable(device: torch.device) -> None:
    if error := sticky_error(device):
        raise RuntimeError(
            f"the GPU is unusable after an earlier error ({str(error).splitlines()[0]}). "
            "Run the case on the CPU to find the cause"
        ) from error


def generator_state(device: torch.device) -> bytes:
    """Of the CPU and, for any CUDA device, of every GPU: a case need not draw on the current one."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]
    return b"".join(state.numpy().tobytes() for state in states)


def matmul_precision() -> str:
    """Once the switches of torch 2.9 are used, the older ones raise when read."""
    newer = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return newer or torch.get_float32_matmul_precision()


def _precisions(device: torch.device) -> list[tuple[Any, str]]:
    """The switches of torch 2.9 and later that can let float32 round to fewer bits, with their values."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    switches = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if device.type == "cuda":
        switches += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return [(each, each.fp32_precision) for each in switches]


def rounds_to_tf32(op: str) -> bool:
    """Whether a GPU may round the operands of this op, such as `aten::mm`. cuDNN may by default."""
    if "convolution" in op or "cudnn_rnn" in op:
        newer = getattr(getattr(torch.backends.cudnn, "conv", None), "fp32_precision", None)
        return newer == "tf32" if newer else torch.backends.cudnn.allow_tf32
    return bool(_PRODUCTS.fullmatch(op)) and matmul_precision() in ("tf32", "high", "medium")


def is_capturing() -> bool:
    """While a CUDA graph is captured, nothing may be read on the host."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_be_captured() -> bool:
    """A CUDA graph is captured on a side stream, and its warm-up runs on one too."""
    return torch.cuda.is_initialized() and torch.cuda.current_stream().stream_id != 0


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Turn TF32 and its like off: a 10-bit mantissa would hide a fault of 0.1%.

    A switch that is off is left alone, since setting it would change the keys of Inductor's caches.
    """
    reduced = [(switch, value) for switch, value in _precisions(device) if value in ("tf32", "bf16")]
    with ExitStack() as undo:
        for switch, precision in reduced:
            undo.callback(setattr, switch, "fp32_precision", precision)
        # The older switches must agree with the newer, and raise if the case has made them differ.
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if device.type == "cuda" and torch.backends.cudnn.allow_tf32:
                undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
                torch.backends.cudnn.allow_tf32 = False
        for switch, _ in reduced:
            switch.fp32_precision = "ieee"
        yield


@contextmanager
def one_precision(device: torch.device, tf32: bool | None) -> Iterator[bool | None]:
    """Turn TF32 on or off for matrix products and convolutions alike, and say which it is.

    With None a GPU follows the switch for matrix products, and the CPU is left as it is.
    """
    if tf32 is None and device.type != "cuda":
        yield None
        return
    tf32 = matmul_precision() in ("tf32", "high", "medium") if tf32 is None else tf32
    with full_float32(device), ExitStack() as undo:
        if tf32:
            for switch, precision in _precisions(device):
                undo.callback(setattr, switch, "fp32_precision", precision)
            undo.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision("high")
        if tf32 and device.type == "cuda":
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", False)
            torch.backends.cudnn.allow_tf32 = True
        yield tf32


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """The most that torch's allocator holds during a step, above what it held before.

    It is the lesser of two steps, since one may be a rare kind, such as a backstop's.
    """
    return min(_peak_of_one(step, device) for _ in range(2))


def _peak_of_one(step: Callable[[], object], device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
    )
    return max(accumulate((size for _, size in changes), initial=0))


def seconds_in_products(step: Callable[[], object], device: torch.device) -> float | None:
    """The time that a step spends in matrix products, convolutions and attention."""
    on_gpu = device.type == "cuda"
    if on_gpu and torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():
        return None
    with torch.autograd.profiler.profile(use_kineto=True, use_device="cuda" if on_gpu else None) as profile:
        step()
    products = [event for event in profile.function_events if _PRODUCTS.fullmatch(event.name)]
    return sum(x.self_device_time_total if on_gpu else x.self_cpu_time_total for x in products) / 1e6
