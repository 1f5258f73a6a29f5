import pytest
import torch

from gradgauge.base.compat import TorchDispatchMode


@pytest.fixture
def hybrid_route():
    if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
        pytest.skip(f"torch {torch.__version__} has no TorchDispatchMode.ignore_compile_internals")


@pytest.fixture(autouse=True)
def _route_is_there(request):
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("route") == "hybrid":
        request.getfixturevalue("hybrid_route")
