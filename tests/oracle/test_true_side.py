"""A backend that differs from eager is wrong, unless eager is the one that has lost the true derivative."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from commands import write_case
from gradgauge.cli import main
from planting import judged, leaf, swapped_for

SHARED_KEYS = """
from torch.utils.checkpoint import checkpoint

class Net(torch.nn.Linear):
    def first(self, h, shared):
        shared["keys"] = super().forward(h)
        return h.sin()

    def forward(self, h):
        shared = {}
        h = checkpoint(self.first, h, shared, use_reentrant=True)
        return checkpoint(lambda h: h * shared["keys"], h, use_reentrant=True)

def case():
    return Net(3, 3), (torch.randn(2, 3, requires_grad=True),)
"""


def losing(x, run=lambda f, x: checkpoint(f, x, use_reentrant=True), factor=1.0):
    """A reentrant checkpoint gives no gradient to what leaves it by a side effect."""
    kept = []
    y = run(lambda x: kept.append(x.exp()) or x.sin(), x)
    return y * (kept[-1] * factor + (kept[-1] * (1 - factor)).detach())


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "ok"), (0.98, "wrong")])
def test_a_backend_is_right_only_if_it_has_the_true_gradient(factor, verdict):
    cell = judged(losing, (leaf(8),), swapped_for(lambda x: losing(x, lambda f, x: f(x), factor)))
    assert (cell.verdict, "finite differences refute eager" in cell.detail) == (verdict, verdict == "ok")


def test_a_gradient_that_eager_gives_only_to_backward_is_no_fault():
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2))

    def fn(x):
        h = layers[0](x)
        return layers[1](h) if torch.compiler.is_compiling() else checkpoint(layers[1], h, use_reentrant=True)

    cell = judged(fn, (torch.randn(2, 3),), "aot_eager")
    assert cell.verdict == "ok" and any("reentrant checkpoint" in note for note in cell.notes)


class Sine(torch.autograd.Function):
    """With a surrogate gradient."""

    forward = staticmethod(lambda ctx, x: x.sin())
    backward = staticmethod(lambda ctx, g: g / 2)


def hooked(x):
    (y := x.sin()).register_hook(lambda g: g / 2)
    return y * 1


@pytest.mark.parametrize(
    "meant", [lambda x: Sine.apply(x), lambda x: (x.sin() + x.sin().detach()) / 2, hooked]
)
def test_a_gradient_that_is_meant_to_differ_from_the_slope_stays_the_reference(meant):
    assert judged(meant, (leaf(8),), swapped_for(torch.sin)).verdict == "wrong"


def test_the_advice_blames_eager_and_training_finds_the_models_own_fault(tmp_path, capsys):
    words = ["check", str(write_case(tmp_path, SHARED_KEYS)), "--for", "training", "--no-timing"]
    words += ["--skip", "switch,reshape,layout,state,training,autocast", "--backend"]
    assert main([*words, "joint_eager"]) == 1
    out = " ".join(capsys.readouterr().out.split())
    assert (
        "Do not stay with eager" in out and "or use joint_eager" in out and "eager, gradcheck: wrong" in out
    )
    assert main([*words, "eager"]) == 1
    assert "Mend the model first" in capsys.readouterr().out
