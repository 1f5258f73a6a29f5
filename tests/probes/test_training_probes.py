"""Faults that only a change of state, memory or mode brings out, and models that must raise no alarm."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradgauge
from planting import judged, leaf, swapped_for, tampering, tap, with_zero_cotangents


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), 2.0
        self.register_buffer("shift", torch.zeros(3))

    def forward(self, x, power=2.0):
        return (self.layer(x) * self.scale + self.shift).abs() ** power


def test_layout_sees_an_argument_read_as_dense_memory():
    def dense(fn):
        return lambda x: fn(x if x.is_contiguous() else x.flip(0))

    assert judged(torch.sin, (leaf(4, 3),), dense).verdict == "ok"
    cell = judged(torch.sin, (leaf(4, 3),), dense, "layout")
    assert cell.verdict == "wrong" and "arguments" in cell.detail


def test_layout_sees_a_cotangent_whose_offset_is_ignored():
    def backend(fn):
        return lambda x: tap(fn(x), lambda g: g * (2 if g.storage_offset() else 1))

    assert judged(torch.sin, (leaf(4, 3),), backend).verdict == "ok"
    assert "cotangents" in judged(torch.sin, (leaf(4, 3),), backend, "layout").detail


def stale_buffer(model):
    shift = model.shift.clone()
    return lambda x, power: (model.layer(x) * model.scale + shift).abs() ** power


def stale_submodule(model):
    layer = model.layer
    return lambda x, power: (layer(x) * model.scale + model.shift).abs() ** power


def stale_from_the_third_value(which):
    def backend(model):
        values = []

        def run(x, power):
            now = {"scale": model.scale, "power": power}
            values.extend({now[which]} - set(values))
            now[which] = values[min(values.index(now[which]), 2)]
            return (model.layer(x) * now["scale"] + model.shift).abs() ** now["power"]

        return run

    return backend


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        (stale_buffer, "weights and buffers moved"),
        (stale_submodule, "a submodule replaced"),
        (stale_from_the_third_value("scale"), "new numbers in the model, 3 of 4"),
        (stale_from_the_third_value("power"), "new numbers in the arguments, 3 of 4"),
    ],
)
def test_state_sees_what_a_backend_has_baked_in(backend, call):
    cell = judged(Scaled(), (torch.randn(5, 3), 2.0), backend, "state")
    assert cell.verdict.is_silent_fault and call in cell.detail


def test_state_moves_a_tensor_that_is_neither_parameter_nor_buffer():
    model = nn.Linear(3, 3)
    model.temperature = torch.tensor(1.5)
    model.register_forward_hook(lambda module, args, result: result / module.temperature)
    cell = judged(model, (leaf(2, 3),), lambda m: lambda x: m.forward(x) / 1.5, "state")
    assert cell.verdict == "wrong" and "moved in place" in cell.detail


def test_a_step_that_the_backend_refused_does_not_make_its_later_results_wrong():
    def without_backward(model):
        return lambda x: tap(model(x), lambda gradient: 1 / 0)

    assert judged(nn.Linear(3, 3), (leaf(2, 3),), without_backward, "training").verdict == "error"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "error"), (2, "wrong")])
def test_state_that_a_failed_forward_left_behind_is_no_silent_fault(factor, verdict):
    class Nesting(nn.Linear):
        depth = 0

        def forward(self, x, inside=lambda: None):
            self.depth += 1
            inside()
            self.depth -= 1
            return super().forward(x) + self.depth

    divisors = iter([0])

    def raises_once(model):
        return lambda x: model(x, lambda: 1 / next(divisors, 1)) * factor

    assert judged(Nesting(3, 3), (leaf(2, 3),), raises_once).verdict == verdict


def test_training_sees_a_result_that_the_next_call_overwrites():
    def pooled(fn):
        pool = torch.zeros(4)
        return lambda x: (fn(x), pool.copy_(x.detach()))

    def fn(x):
        return x.sin(), x.detach().clone()

    cell = judged(fn, (leaf(4),), lambda _: pooled(torch.sin), "training")
    assert cell.verdict == "wrong" and "read after the next call" in cell.detail


def test_zeros_for_none_are_a_fault_only_where_the_loss_leaves_a_parameter_out():
    heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])

    def both(x):
        return heads[0](x), heads[1](x)

    x = torch.randn(4, 3)
    first_alone = gradgauge.Case(both, (x,), loss=lambda y: y[0].sum())
    assert judged(first_alone, (), with_zero_cotangents, "training").verdict == "wrong"
    cell = judged(both, (x,), with_zero_cotangents, "training")
    assert cell.verdict == "ok" and any("None" in note for note in cell.notes)


def test_autocast_sees_a_backend_that_keeps_the_state_of_its_first_call():
    def frozen(fn):
        def run(x):
            with torch.autocast("cpu", enabled=False):
                return fn(x)

        return run

    assert judged(nn.Linear(3, 3), (leaf(4, 3),), frozen).verdict == "ok"
    assert judged(nn.Linear(3, 3), (leaf(4, 3),), frozen, "autocast").verdict == "wrong"


def test_hooks_sees_a_backend_that_goes_round_a_submodules_call():
    model = nn.Sequential(nn.Linear(3, 3))
    cell = judged(model, (leaf(4, 3),), lambda m: m[0].forward, "hooks")
    assert cell.verdict == "wrong" and "forward hook" in cell.detail


def test_aliasing_sees_a_write_that_does_not_reach_an_overlapping_argument():
    def fn(history, x, gain):
        return (history.mul_(0.5) + x) * gain

    args = torch.randn(4), torch.randn(4), leaf(4)
    backend = swapped_for(lambda history, x, gain: fn(history, x.clone(), gain))
    assert judged(fn, args, backend).verdict == "ok"
    assert "overlapping" in judged(fn, args, backend, "aliasing").detail


def test_aliasing_sees_a_misuse_that_eager_refuses_and_a_backend_gets_wrong():
    def unversioned(fn):
        return lambda x, w: fn(x.data, w)

    args = torch.randn(4), leaf(4)
    cell = judged(torch.mul, args, unversioned, "aliasing")
    assert cell.verdict == "wrong" and "an input overwritten" in cell.detail
    assert judged(torch.mul, args, swapped_for(lambda x, w: x.clone() * w), "aliasing").verdict == "ok"


def test_a_misuse_does_not_cost_a_result_its_hook():
    def hooked(exp):
        def fn(x):
            result = exp(x).view(2, 2)
            result.register_hook(lambda gradient: gradient / 2)
            return result

        return fn

    saves_a_copy = swapped_for(hooked(lambda x: x.exp().clone()))
    assert judged(hooked(torch.exp), (leaf(4),), saves_a_copy, "aliasing").verdict == "ok"


def test_forward_mode_sees_a_wrong_tangent():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient)
        jvp = staticmethod(lambda ctx, tangent: tangent * 2)

    def backend(fn):
        return lambda *args: fn(*(Doubled.apply(x) if torch.is_tensor(x) else x for x in args))

    assert judged(torch.sin, (leaf(4),), backend).verdict == "ok"
    assert judged(torch.sin, (leaf(4),), backend, "forward_mode").verdict == "wrong"


def test_reshape_varies_the_last_dimension():
    backend = tampering(lambda g: g * (2 if g.shape[-1] % 2 == 0 else 1))
    cell = judged(torch.sin, (leaf(3, 5, 7),), backend, "reshape")
    assert cell.verdict == "wrong" and "other dimensions" in cell.detail


def ordinary_models():
    convolution = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Dropout(0.2))
    yield convolution, (leaf(4, 2, 5, 5),)
    yield Scaled(), (torch.randn(5, 3), 2.0)
    yield torch.sparse.mm, (torch.eye(3).to_sparse(), leaf(3, 2))
    yield torch.sparse.sampled_addmm, (torch.eye(3).to_sparse_csr().requires_grad_(), leaf(3, 2), leaf(2, 3))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("index", range(4))
def test_an_honest_backend_passes_every_probe_and_the_model_is_left_as_it_was(index):
    fn, args = list(ordinary_models())[index]
    before = copy.deepcopy(fn.state_dict()) if isinstance(fn, nn.Module) else None
    options = {"for_use": "training", "probes": "hooks,aliasing", "isolate": False}
    cells = gradgauge.check(fn, args, backends=[lambda fn: fn], **options).cells
    assert [cell.detail for cell in cells if cell.verdict != "ok"] == []
    if before:
        torch.testing.assert_close(fn.state_dict(), before, rtol=0, atol=0)


def test_nothing_is_replaced_under_ddp_which_forbids_it(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2)))
        cell = judged(parallel, (torch.randn(3, 2),), "eager", "state")
    finally:
        dist.destroy_process_group()
    assert cell.verdict == "ok", cell.detail
