"""Each probe must catch a fault that only its own calls bring out."""

from itertools import count

import pytest
import torch
from torch import nn

from gradgauge import Case
from gradgauge.base import compat
from planting import judged, leaf, needs_torchscript, swapped_for, tampering, tap, with_zero_cotangents


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def test_first_order_sees_a_fault_that_starts_on_the_third_call():
    calls = count(1)
    cell = judged(torch.sin, (leaf(4),), tampering(lambda g: g * (1.01 if next(calls) >= 3 else 1)))
    assert cell.verdict == "wrong"
    assert "call 3" in cell.detail


def test_first_order_sees_gradients_that_overwrite_in_place_of_accumulating():
    def overwriting(model):
        return lambda x: (model.zero_grad(), model(x))[1]

    assert "accumulating" in judged(mlp(), (torch.randn(5, 3),), overwriting).detail


def test_first_order_differentiates_each_output_alone():
    def fn(x):
        return {"plain": x * 3, "root": x.sqrt()}

    cell = judged(fn, (torch.tensor([0.0, 1.0], requires_grad=True),), with_zero_cotangents)
    assert cell.verdict == "wrong"
    assert "output['plain'] alone" in cell.detail


def test_a_refusal_to_retain_the_graph_is_only_a_note():
    def donating(gradient):
        if compat.graph_is_kept():
            raise RuntimeError("This backward function was compiled with non-empty donated buffers")
        return gradient

    cell = judged(torch.sin, (leaf(4),), tampering(donating))
    assert cell.verdict == "ok"
    assert any("retain_graph" in note for note in cell.notes)


def test_a_silent_fault_outranks_an_earlier_error():
    calls = count(1)

    def change(gradient):
        if next(calls) == 1:
            raise RuntimeError("not yet")
        return gradient * 2

    assert judged(torch.sin, (leaf(4),), tampering(change)).verdict == "wrong"


def test_second_order_sees_a_backward_that_is_not_differentiable():
    fault = tampering(lambda g: g.detach())
    assert judged(torch.sin, (leaf(4),), fault).verdict == "ok"
    assert judged(torch.sin, (leaf(4),), fault, "second_order").verdict == "dropped"


def test_switch_sees_an_output_that_requires_grad_once_inputs_are_frozen():
    cell = judged(torch.sin, (leaf(4),), swapped_for(lambda x: x.sin().requires_grad_()), "switch")
    assert cell.verdict == "spurious"


def test_switch_sees_a_plan_made_without_gradients_and_kept():
    def sticky(fn):
        first = []

        def call(x):
            first.append(x.requires_grad)
            return fn(x) if first[0] else fn(x).detach()

        return call

    cell = judged(torch.sin, (leaf(4),), sticky, "switch")
    assert cell.verdict == "dropped"
    assert "after a warm-up all frozen" in cell.detail


def test_switch_blames_no_backend_for_an_inference_tensor_that_the_model_keeps():
    class Caching(nn.Linear):
        last = 1

        def forward(self, x):
            y = super().forward(x) * self.last
            self.last = y.detach().cos()
            return y

    cell = judged(Caching(3, 3), (leaf(3),), "eager", "switch")
    assert cell.verdict == "ok"
    assert "eager raised RuntimeError: Inference tensors cannot be saved" in cell.notes[0]


def test_switch_blames_a_backend_that_keeps_an_inference_tensor_itself():
    def caching(model):
        kept = [1]

        def call(x):
            y, kept[0] = model(x) * kept[0], torch.ones(3)
            return y

        return call

    assert judged(nn.Linear(3, 3), (leaf(3),), caching, "switch").verdict == "error"


@needs_torchscript
def test_switch_sees_a_trace_that_ignores_eval():
    model = nn.Sequential(nn.BatchNorm1d(3))
    assert "eval mode" in judged(model, (torch.randn(6, 3),), "jit_trace", "switch").detail
    assert judged(model, (torch.randn(6, 3),), "jit_script", "switch").verdict == "ok"


@needs_torchscript
@pytest.mark.parametrize(
    ("fn", "call"),
    [(lambda x: x * len(x), "size 6 for 4"), (lambda x: x * 2 if x.sum() > 0 else x * 3, "other sign")],
)
def test_reshape_sees_what_a_trace_baked_in(fn, call):
    cell = judged(fn, (torch.rand(4, requires_grad=True),), "jit_trace", "reshape")
    assert cell.verdict == "wrong"
    assert call in cell.detail


def test_reshape_resizes_only_what_eager_allows():
    cell = judged(lambda x, w: x @ w, (leaf(3, 3), leaf(3, 2)), probe="reshape")
    assert "size 9 for 3" in dict(cell.call_seconds)


def test_reshape_says_so_when_no_other_size_fits():
    assert "more_inputs" in judged(lambda x: x.view(2, 2), (leaf(4),), probe="reshape").notes[0]


def test_reshape_takes_the_further_examples_of_a_case():
    case = Case(lambda x: x * len(x), (leaf(4),), more_inputs=[(leaf(7),)])
    assert "further example 1" in judged(case, (), "make_fx", "reshape").detail


@pytest.mark.parametrize("batch_dims", [None, 0])
def test_vmap_grad_covers_parameters_around_the_transform(batch_dims):
    cell = judged(Case(mlp(), (torch.randn(5, 3),), batch_dims=batch_dims), (), "aot_eager", "vmap_grad")
    assert cell.verdict == "ok"
    assert "the per-sample gradient for 0.weight" in {tensor.name for tensor in cell.tensors}


def test_vmap_grad_sees_a_fault_that_shows_only_inside_the_transform():
    def stopping(fn):
        return fn if isinstance(fn, nn.Module) else lambda x: fn(x.detach()) + 0 * x

    cell = judged(torch.sin, (leaf(4),), stopping, "vmap_grad")
    assert cell.verdict == "dropped"
    assert "inside" in cell.detail


def test_autograd_grad_inside_vmap_gets_its_remedy():
    cell = judged(
        lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0], (leaf(3),), probe="vmap_grad"
    )
    assert cell.verdict == "inconclusive"
    assert "torch.func.grad" in cell.detail


def test_a_loss_is_differentiated_in_place_of_the_outputs():
    case = Case(lambda x: (x.sin(), x.cos()), (leaf(4),), loss=lambda result: result[0].sum())
    assert judged(case, (), swapped_for(lambda x: (x.sin(), tap(x, torch.neg).cos()))).verdict == "ok"
    assert judged(case, (), swapped_for(lambda x: (tap(x, torch.neg).sin(), x.cos()))).verdict == "wrong"


def test_wrt_picks_tensors_by_submodule_and_by_key():
    model = mlp()
    case = Case(
        lambda batch: model(batch["x"]), ({"x": torch.randn(5, 3), "y": leaf(2)},), wrt=["x", "model.2"]
    )
    gradients = {t.name.split(" for ")[1] for t in judged(case, ()).tensors if " for " in t.name}
    assert gradients == {"batch['x']", "model.2.weight", "model.2.bias"}
