"""What `Module.__call__` does besides the forward."""

from typing import Any

import torch


def module_backward_hooks(module: Any) -> Any:
    """What `Module.__call__` sets up for its full backward hooks."""
    hooks = module._get_backward_hooks()[0], module._get_backward_pre_hooks()
    return torch.utils.hooks.BackwardHook(module, *hooks)


def global_module_hooks() -> tuple[Any, ...]:
    scope = vars(torch.nn.modules.module)
    return tuple(
        scope[f"_global_{way}{when}_hooks"] for way in ("forward", "backward") for when in ("", "_pre")
    )


def initialise_lazy_module(module: Any, args: Any, kwargs: Any) -> None:
    module._infer_parameters(module, args, kwargs)


def call_adds_to_forward(module: Any) -> bool:
    """Whether calling the module does more than its `forward`."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any((*hooks, *global_module_hooks())) or type(module).__call__ is not torch.nn.Module.__call__
