"""Check and time PyTorch gradients through compilation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradgauge.api import assert_gradients as assert_gradients
    from gradgauge.api import check as check
    from gradgauge.case import Case as Case
    from gradgauge.deploying.dry_run import partition as partition
    from gradgauge.diagnosis.watching.intercept import watch as watch
    from gradgauge.joint import compile as compile
    from gradgauge.results import load_results as load_results

__version__ = "0.1.0"

# Imported on first use, so that `gradgauge --help` does not wait for torch.
_HOMES = {
    "Case": "gradgauge.case",
    "assert_gradients": "gradgauge.api",
    "check": "gradgauge.api",
    "compile": "gradgauge.joint",
    "partition": "gradgauge.deploying.dry_run",
    "load_results": "gradgauge.results",
    "watch": "gradgauge.diagnosis.watching.intercept",
}
__all__ = list(_HOMES)
# The manual names things in these, as in `gradgauge.joint.load`.
_MODULES = ("engines", "errors", "history", "hybrid", "joint")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gradgauge' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
