"""What the calling thread is inside of, and how to step out of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from gradgauge.base.compat.autograd import in_forward_mode, without_saved_tensors_hooks
from gradgauge.base.compat.dispatcher import function_modes
from gradgauge.base.compat.dynamo import dynamo_config
from gradgauge.base.compat.functorch import outside_transforms, transforms_active
from gradgauge.base.compat.names import private
from gradgauge.base.compat.torchscript import unoptimised_scripts

_without_dispatch_modes = private("torch.utils._python_dispatch._disable_current_modes")

_ModeKey = private("torch._C._TorchDispatchModeKey")
_dispatch_mode = private("torch._C._get_dispatch_mode")
_dispatch_modes = private("torch._C._len_torch_dispatch_stack")
_dispatch_mode_stack = private("torch.utils._python_dispatch._get_current_dispatch_mode_stack")
_parametrize = private("torch.nn.utils.parametrize")
_function_mode_stack = private("torch.overrides._get_current_function_mode_stack")
_kl = private("torch.distributions.kl")


def kl_registrations() -> int:
    """A number that changes with each `register_kl`."""
    return hash(tuple(_kl._KL_REGISTRY.values()))


@contextmanager
def isolated() -> Iterator[None]:
    """Leave whatever the caller is inside of: transforms, dispatch modes, checkpointing, inference mode."""
    with ExitStack() as stack:
        grad_enabled = torch.is_grad_enabled()
        stack.enter_context(outside_transforms())
        stack.enter_context(_without_dispatch_modes())
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(unoptimised_scripts())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(without_saved_tensors_hooks())
        yield


def needing_eager() -> str | None:
    """What the caller is inside of that a graph would bypass, such as a mode from another package."""
    if _parametrize._cache_enabled:
        return "parametrize.cached()"
    if function_modes() or _dispatch_modes():
        for kind in map(type, (*_function_mode_stack(), *_dispatch_mode_stack())):
            if kind.__module__.partition(".")[0] not in ("torch", "gradgauge"):
                return kind.__name__
    return None


def what_is_tracing() -> str | None:
    """The tracer or transform that the caller is inside of, if any."""
    found = {
        "a torch.func transform or forward mode": transforms_active() or in_forward_mode(),
        "a tracer": torch.jit.is_tracing() or any(map(_dispatch_mode, (_ModeKey.FAKE, _ModeKey.PROXY))),
        "compiled autograd": dynamo_config.compiled_autograd,
    }
    return next((name for name, is_active in found.items() if is_active), None)
