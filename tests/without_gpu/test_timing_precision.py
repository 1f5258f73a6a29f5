"""Eager is timed under the backend's own TF32 setting."""

import pytest
import torch

import gradgauge
from gradgauge.backends.base import Backend, Compiled
from gradgauge.backends.hybrid import HybridBackend
from gradgauge.backends.joint import Joint
from gradgauge.backends.tensorrt import TensorRTBackend
from planting import leaf


class Fixed(Backend):
    """As an engine, which ignores torch's switches."""

    def __init__(self, tf32):
        self.tf32 = tf32

    def uses_tf32(self):
        return self.tf32

    def compile(self, fn, args, kwargs):
        return Compiled(torch.sin)


@pytest.mark.parametrize(("tf32", "own", "timed"), [(True, "highest", "high"), (False, "high", "highest")])
def test_eager_follows_the_backend_and_the_row_records_it(monkeypatch, request, tf32, own, timed):
    seen = []
    monkeypatch.setattr(torch, "noted", lambda: seen.append(torch.get_float32_matmul_precision()), False)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(own)
    options = {"backends": [Fixed(tf32)], "probes": "first_order", "isolate": False, "timing": True}
    (timing,) = gradgauge.check(lambda x: torch.noted() or x.sin(), (leaf(3),), **options).timings
    assert (seen[-1], timing.tf32, torch.get_float32_matmul_precision()) == (timed, tf32, own)


def test_each_route_to_tensorrt_reports_its_own_setting():
    off = Joint("tensorrt"), HybridBackend("tensorrt"), TensorRTBackend(disable_tf32=True)
    on = Joint("tensorrt", tf32=True), HybridBackend("tensorrt", tf32=True), TensorRTBackend()
    assert [backend.uses_tf32() for backend in (*off, *on)] == [False] * 3 + [True] * 3
