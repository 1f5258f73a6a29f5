"""Probes: sequences of calls, put identically to eager and to a backend."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradgauge.probes.base import Probe

# Each is the `all_series` function of the module with its name.
PROBES = {
    "first_order": "outputs and gradients over several calls, asked for in every way",
    "second_order": "gradients of gradients, for all tensors together and each alone",
    "vmap_grad": "per-sample gradients, compiled around the transform and inside it",
    "switch": "what requires grad, or the mode, changes after warm-up",
    "reshape": "new values and sizes after warm-up",
    "reload": "saved, then loaded in a new process",
}


def load_probe(name: str) -> "Probe":
    return import_module(f"{__name__}.{name}").all_series
