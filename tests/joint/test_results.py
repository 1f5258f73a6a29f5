"""Results and kept activations take part in autograd, and share memory, as eager's do."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from gradgauge.errors import UsageError
from gradgauge.joint import compile

pytestmark = pytest.mark.filterwarnings("error:gradgauge", "ignore:Full backward hook")


def same_as_eager(observe, fn):
    found, compiled = [], compile(copy.deepcopy(fn), "eager", fullgraph=True)
    for f in (compiled, fn):
        torch.manual_seed(0)
        found.append(observe(f))
    torch.testing.assert_close(*found)
    assert compiled.stats.forward_runs
    return compiled


def chain(x):
    low = x.sin()
    part = low[1:]
    high = (part * x[1:]).exp()
    return low, part, high, (high.sum() * low.square() + x**3).sum()


def retained(x, *results):
    for result in results[:-1]:
        result.retain_grad()
    (results[-1] + results[0].sum()).backward()
    return [y.grad for y in (x, *results[:-1])]


def clipped(x, low, part, high, loss):
    high.register_hook(lambda g: g.clamp(-0.1, 0.1))
    low.register_hook(lambda g: g.flip(0))
    return grad(loss, x)


USES = {
    "each": lambda x, *ys: [grad(ys[-1], y, retain_graph=True) for y in (x, *ys[:-1])],
    "together": lambda x, *ys: grad(ys[-1] + ys[2].sum() + ys[0].prod(), (x, *ys[:-1])),
    "second_order": lambda x, low, part, high, loss: grad(
        grad(loss, low, create_graph=True)[0].square().sum(), (low, x)
    ),
    "later_in_a_result": lambda x, low, part, high, loss: grad(
        grad(loss, x, create_graph=True)[0].sum(), part
    ),
    "retained": retained,
    "clipped": clipped,
    "batched": lambda x, low, part, high, loss: grad(high, low, torch.eye(2), is_grads_batched=True),
}


@pytest.mark.parametrize("use", USES)
def test_a_gradient_in_a_result_is_eagers(use):
    def observe(f):
        x = torch.randn(3, requires_grad=True)
        return USES[use](x, *f(x))

    same_as_eager(observe, chain)


@pytest.mark.parametrize(
    "differentiate", [lambda y, x: (y.backward(), x.grad)[1], grad], ids=["backward", "grad"]
)
def test_results_that_nobody_watches_share_one_backward_graph(differentiate):
    def observe(f):
        x = torch.randn(3, requires_grad=True)
        results = checkpoint(f, x, use_reentrant=False)
        return differentiate(results[-1] + results[2].sum(), x)

    assert same_as_eager(observe, chain).stats.backward_runs == 1


def test_a_leaf_that_the_function_makes_gets_its_gradient():
    def strained(x):
        strain = torch.zeros(3, 3, requires_grad=True)
        return (x + x @ strain).sin().sum(), strain

    def observe(f):
        x = torch.randn(4, 3, requires_grad=True)
        energy, strain = f(x)
        forces, virial = grad(energy, (x, strain), create_graph=True)
        (forces.square().sum() + virial.square().sum()).backward()
        return forces, virial, x.grad, strain.grad, strain.is_leaf

    same_as_eager(observe, strained)


def test_an_input_that_was_written_carries_the_gradient_of_what_followed():
    def observe(f):
        x = torch.randn(3, requires_grad=True)
        h = x * 1
        return grad(f(h), (h, x))

    same_as_eager(observe, lambda h: h.mul_(3).sin().sum())


class Watched(nn.Module):
    """Grad-CAM's and Opacus's kinds of hook, which keep what they see."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.ReLU(True), nn.Linear(3, 1)
        )
        self.seen, self.kept = [], None
        self.net[0].register_full_backward_hook(self.note)
        self.net[1].register_full_backward_hook(self.note)
        self.net[2].register_forward_hook(self.hook_output)
        self.net[3].register_forward_hook(self.keep_output)

    def note(self, module, inputs, outputs):
        self.seen += [*inputs, *outputs]
        return None if inputs[0] is None else (inputs[0] * 2,)

    def hook_output(self, module, args, y):
        y.register_hook(lambda g: self.seen.append(g.sum().item()))

    def keep_output(self, module, args, y):
        y.retain_grad()
        self.kept = y

    def forward(self, x):
        return self.net(x)


def test_backward_hooks_with_effects_run_on_every_backward():
    def observe(model):
        for rows in range(4, 14):
            model(torch.randn(rows, 2)).square().sum().backward()
        return model.seen, model.kept.grad, [p.grad for p in model.parameters()]

    assert same_as_eager(observe, Watched()).stats.traces <= 2


LAYOUTS = {
    "dense": lambda table: table[:2],
    "columns": lambda table: table[:2, :2],
    "transposed": lambda table: table.T,
    "stepped": lambda table: table[:, ::2],
}


@pytest.mark.parametrize(
    "take",
    [
        torch.Tensor.contiguous,
        lambda x: x.reshape(-1),
        lambda x: F.dropout(x, 0.5, False),
        lambda x: x[0].detach(),
    ],
    ids=["contiguous", "reshape", "idle_dropout", "view"],
)
def test_an_op_returns_its_input_only_when_eagers_does(take):
    def observe(f):
        tables = []
        for layout in LAYOUTS.values():
            for write_inside in (True, False):
                tables.append(torch.zeros(4, 4))
                f(layout(tables[-1]), write_inside).add_(2)
        return tables

    same_as_eager(observe, lambda x, writes: take(x).add_(1) * 2 if writes else take(x))


def test_a_returned_view_follows_its_buffer():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(4))

        def forward(self, x):
            self.slots[:2] = x
            return self.slots[:2]

    same_as_eager(lambda f: [f(torch.ones(2)), f(torch.full((2,), 5.0))], Cache())


def test_results_that_overlap_can_be_written_under_autograd():
    def observe(f):
        x = torch.randn(4, requires_grad=True)
        head, tail = f(x)
        head.mul_(3)
        return tail, grad(tail.square().sum(), x)

    same_as_eager(observe, lambda x: ((h := x * 2)[:3], h[1:]))


def test_ddp_sees_every_backward(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, x = nn.Linear(2, 2), torch.randn(3, 2)
        expected = grad(model(x).sum(), model.weight)[0] * 2
        parallel = nn.parallel.DistributedDataParallel(model)
        parallel.register_comm_hook(None, doubled)
        compiled = compile(parallel, "eager")
        for _ in range(3):
            model.zero_grad()
            compiled(x).sum().backward()
            torch.testing.assert_close(model.weight.grad, expected)
        assert (compiled.stats.traces, compiled.stats.backward_runs) == (1, 3)
        model.zero_grad()
        with pytest.warns(RuntimeWarning, match="in eager, because it uses parallel.reducer"):
            compile(lambda x: parallel(x), "eager")(x).sum().backward()
        torch.testing.assert_close(model.weight.grad, expected)
    finally:
        dist.destroy_process_group()


def doubled(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer() * 2)
    return future


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_hook_on_a_result_runs_once_whatever_the_gradient_is_taken_in(differentiates):
    def fn(x):
        low = x.sin()
        low.register_hook(lambda gradient: gradient / 2)
        high = low.exp()
        return low, grad(high.sum(), x, create_graph=True)[0] if differentiates else high

    def observe(f):
        x = torch.randn(3, requires_grad=True)
        low, high = f(x)
        pairs = (low, low), (high, low), (high, x), (low + high, (low, x))
        return [grad(y.sum(), sources, retain_graph=True) for y, sources in pairs]

    same_as_eager(observe, fn)


def test_results_of_a_view_taken_under_no_grad_require_grad_as_eagers_do():
    def fn(x):
        with torch.no_grad():
            view = x.t()
        low = view * view
        return low, low.sin()

    def observe(f):
        low, high = f(torch.randn(2, 2, requires_grad=True))
        return grad(high.sum(), low)

    same_as_eager(observe, fn)


def test_a_view_is_refused_once_its_base_has_been_reshaped_in_place():
    def fn(x, returns_view):
        base = x.floor()  # its zero gradient hides the difference from a comparison with eager
        view = base.t()
        total = view.sum()
        base.t_()
        return view if returns_view else total, base

    x = torch.randn(2, 2, requires_grad=True)
    torch.testing.assert_close(compile(fn, "eager")(x, False), fn(x, False))
    with pytest.raises(UsageError, match="reshaped in place"):
        compile(fn, "eager", fullgraph=True)(x, True)


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_hook_that_clips_sees_the_whole_gradient_of_results_that_are_chained(differentiates):
    def fn(x):
        inner = x * 3
        inner.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        low = inner * inner
        high = inner * low
        return low, grad(high.sum(), x, create_graph=True)[0] + high if differentiates else high

    def observe(f):
        x = torch.rand(3, requires_grad=True)
        low, high = f(x + 1)
        low.retain_grad()
        (low + high).sum().backward()
        return x.grad, low.grad

    same_as_eager(observe, fn)


@pytest.mark.parametrize("results", [lambda y: (y,), lambda y: (y, y * y)], ids=["alone", "chained"])
@pytest.mark.parametrize("op", [torch.tanh, lambda x: checkpoint(torch.tanh, x, use_reentrant=False)])
def test_a_second_derivative_passes_the_hook_on_a_result_that_was_saved(op, results):
    def fn(x):
        y = op(x)
        y.register_hook(lambda gradient: gradient / 2)
        return results(y)

    def observe(f):
        x = torch.randn(3, requires_grad=True)
        firsts = [grad(y.sum(), x, create_graph=True)[0] for y in f(x)]
        return [grad(first.sum(), x, retain_graph=True) for first in firsts]

    same_as_eager(observe, fn)


def packed_by(pack):
    def fn(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
            return x.tanh()

    return fn


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
        packed_by(torch.clone),
    ],
    ids=["checkpoint", "reentrant", "copied"],
)
def test_the_caller_may_write_to_a_result_that_eager_does_not_keep(fn):
    def observe(f):
        x = torch.randn(3, requires_grad=True)
        f(x).mul_(2).sum().backward()
        return x.grad

    same_as_eager(observe, fn)


def test_a_write_raises_where_only_a_later_op_is_checkpointed():
    def fn(x):
        y = x.tanh()
        return y, checkpoint(torch.sin, y, use_reentrant=False)

    for f in (fn, compile(fn, "eager", fullgraph=True)):
        y, _ = f(torch.randn(3, requires_grad=True))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.mul_(2).sum().backward()


def test_a_write_raises_where_a_saved_tensors_hook_keeps_the_result_itself():
    """Eager checks no version under a hook, and would take the written values for the result."""
    y = compile(packed_by(torch.detach), "eager", fullgraph=True)(torch.randn(3, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.mul_(2).sum().backward()


def test_forward_mode_is_not_refused_for_a_hook_on_a_result():
    def fn(x):
        low = x.sin()
        low.register_hook(lambda gradient: gradient / 2)
        return low, low.exp()

    x, ad = torch.randn(3, requires_grad=True), torch.autograd.forward_ad
    with ad.dual_level(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dual = ad.make_dual(x, torch.ones(3))
        found = [[ad.unpack_dual(y).tangent for y in f(dual)] for f in (compile(fn, "eager"), fn)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("part", [..., 0])
def test_a_write_through_detach_leaves_the_tangent_of_an_input(part):
    def fn(x):
        x.detach()[part].mul_(2)
        return x, x.sin()

    def observe(f):
        ad = torch.autograd.forward_ad
        with ad.dual_level():
            return [tuple(ad.unpack_dual(y)) for y in f(ad.make_dual(torch.randn(3), torch.randn(3)))]

    same_as_eager(observe, fn)


def test_a_hook_before_a_write_is_refused_only_on_an_input_that_is_a_view():
    def fn(x):
        x.register_hook(lambda gradient: gradient / 2)
        return x.mul_(3)

    x = torch.ones(3, requires_grad=True)
    compiled = same_as_eager(lambda f: grad(f(x.clone()).sum(), x), fn)
    with pytest.raises(UsageError, match="writes to x, a view"):
        compiled(x.clone()[:])


@pytest.mark.parametrize("chain", ["results", "retained", "written"])
def test_a_hook_that_clips_sees_the_whole_gradient_of_a_tensor_that_is_then_written(chain):
    def fn(x, target):
        inner = x * 3
        inner.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        low = inner.mul_(2).sin()
        if chain == "written":
            low = target.add_(low)
        if chain == "retained":
            low.retain_grad()
        return (low * inner + low, low)[: 2 if chain == "results" else 1]

    def observe(f):
        x = torch.rand(8, requires_grad=True)
        results = f(x, target := x.clone())
        for watched in (target, *results):
            watched.retain_grad()
        (sum(results) + target).sum().backward()
        return x.grad

    same_as_eager(observe, fn)


@pytest.mark.parametrize("of_input", [False, True])
@pytest.mark.parametrize("further", [lambda view: view, lambda view: view[1:]], ids=["itself", "its view"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_hook_on_a_view_ends_when_the_caller_writes_to_its_memory(of_input, further, writes):
    def fn(x):
        view = (x if of_input else x * 2).t()
        view.register_hook(lambda gradient: gradient / 2)
        return further(view)

    def observe(f):
        x = torch.randn(2, 2, requires_grad=True)
        result = f(x.clone())
        return grad((result.mul_(3) if writes else result).sum(), x)

    same_as_eager(observe, fn)


def test_hooks_on_a_view_before_and_after_a_write_are_refused():
    def fn(x):
        base = x * 2
        view = base.t()
        view.register_hook(lambda gradient: gradient / 2)
        base.mul_(3)
        view.register_hook(lambda gradient: gradient / 5)
        return view

    with pytest.raises(UsageError, match="hooks a view both before and after a write"):
        compile(fn, "eager", fullgraph=True)(torch.ones(2, 2, requires_grad=True))


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def test_a_custom_view_of_another_result_raises_after_a_write_to_its_base():
    def fn(x):
        view = x.t()
        return view, Unchanged.apply(view)

    for f in (fn, compile(fn, "eager")):
        _, custom = f(x := torch.ones(2, 2, requires_grad=True).clone())
        x.detach().mul_(2)
        with pytest.raises(RuntimeError, match="is a view and its base"):
            custom.sum().backward()


def test_a_hook_after_a_write_through_detach_is_refused_only_on_an_input_that_is_a_view():
    def fn(x):
        x.detach().mul_(2)
        result = x.sin()
        x.register_hook(lambda gradient: gradient / 2)
        return result

    x = torch.ones(2, 2, requires_grad=True)
    compiled = same_as_eager(lambda f: grad(f(x.clone()).sum(), x), fn)
    with pytest.raises(UsageError, match="writes to x, a view"):
        compiled(x.clone().t())


@pytest.mark.parametrize("view", [lambda x: x[:1].expand(2, 2), lambda x: x[:1], torch.t])
def test_as_strided_of_a_view_has_eagers_gradient(view):
    def observe(f):
        x = torch.randn(2, 2, requires_grad=True)
        return grad(f(x).square().sum(), x)

    same_as_eager(observe, lambda x: view(x).as_strided((2, 2), (1, 2)))


@pytest.mark.parametrize("view", [lambda x: x[:1].expand(2, 2), lambda x: x[:1].as_strided((3,), (1,))])
@pytest.mark.parametrize("is_written", [False, True])
def test_as_strided_of_a_view_forgets_that_view_when_the_caller_writes_to_it(view, is_written):
    def observe(f):
        x = torch.randn(2, 2, requires_grad=True)
        y = f(x)
        if is_written:
            with torch.no_grad():
                y.mul_(2)
        return grad(y.square().sum(), x)

    same_as_eager(observe, lambda x: view(x * 3).as_strided((2, 2), (1, 2)))


@pytest.mark.parametrize("is_input", [False, True])
def test_hooks_before_and_after_a_change_in_place_are_refused_only_if_it_reshapes(is_input):
    def fn(x, change):
        y = x if is_input else x * 2
        y.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
        change(y).register_hook(lambda gradient: gradient / 2)
        return y

    x = torch.ones(2, 2, requires_grad=True)
    compiled = same_as_eager(lambda f: grad(f(x.clone(), torch.sin_).sum(), x), fn)
    with pytest.raises(UsageError, match="before and after an op such as t_"):
        compiled(x.clone(), torch.Tensor.t_)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("is_leaf, is_tracked", [(True, False), (False, False), (False, True)])
def test_a_view_of_an_input_that_was_written_before_has_eagers_gradient(is_leaf, is_tracked, is_hooked):
    def fn(x):
        with torch.set_grad_enabled(is_tracked):
            x.mul_(2)
        view = x.t()
        if is_hooked:
            view.register_hook(lambda gradient: gradient / 2)
        return view

    def observe(f):
        x = torch.arange(4.0).view(2, 2).requires_grad_()  # a leaf, and itself a view
        return grad(f(x if is_leaf else x.clone()).square().sum(), x)

    same_as_eager(observe, fn)


@pytest.mark.parametrize(
    "fn", [torch.det, lambda x: x.slogdet()[1], lambda x: torch.linalg.solve(x, x[0] + 1)]
)
def test_a_factorisation_of_a_matrix_with_gaps_has_eagers_gradient(fn):
    def observe(f):
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
        return [grad(f(matrix).sum(), x) for matrix in (x[:, :4], x[:, ::2], x[:, :4].contiguous().T)]

    same_as_eager(observe, fn)


def test_a_write_to_a_retyped_view_that_was_transposed_in_place_has_eagers_gradient(in_eager):
    def fn(z):
        return torch.view_as_real(z * 2).t_()

    z, weights = torch.randn(2, dtype=torch.complex64, requires_grad=True), torch.randn(2, 2)
    results = fn(z), in_eager(compile(fn, "eager"), z, because="another dtype")
    torch.testing.assert_close(*(grad(y.mul_(weights).sum(), z) for y in results))


@pytest.mark.parametrize("reshape", [torch.Tensor.t_, lambda view: view.transpose_(0, 1)])
@pytest.mark.parametrize("writes_to_base", [False, True])
def test_a_write_after_a_view_was_reshaped_in_place_has_eagers_gradient(reshape, writes_to_base, in_eager):
    def fn(x, scale):
        base = x * scale
        view = reshape(base.view(2, 2))
        (base if writes_to_base else view).mul_(2)
        return view * weights

    x, weights = torch.ones(2, 2, requires_grad=True), torch.arange(4.0).view(2, 2)
    compiled = compile(fn, "eager")
    in_eager(
        compiled, x, torch.zeros(()), because="reshaped in place"
    )  # a zero gradient hides the difference
    torch.testing.assert_close(grad(compiled(x, torch.ones(())).sum(), x)[0], 2 * weights.T)


def test_a_gradient_in_a_result_is_eagers_where_a_write_breaks_the_full_backward():
    def fn(x):
        first = x.exp().add_(1)
        return first, first * 3

    first, second = compile(fn, "eager", fullgraph=True)(torch.ones((), requires_grad=True))
    assert grad(second, first)[0] == 3


def test_an_argument_has_its_gradient_where_a_write_breaks_anothers():
    def fn(x, y):
        return x.sin() * y.exp().add_(1)

    def observe(f):
        x, y = (torch.ones((), requires_grad=True) for _ in range(2))
        with pytest.raises((RuntimeError, UsageError), match="modified by an inplace"):
            grad(f(x, y), y)
        return grad(f(x, y), x)

    same_as_eager(observe, fn)


def test_a_custom_backward_sees_new_state_beside_a_result_that_has_no_backward():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * settings["scale"]

    def observe(f):
        settings["scale"], x = 2.0, torch.ones((), requires_grad=True)
        scaled, _ = f(x)
        settings["scale"] = 5.0
        return grad(scaled, x)

    settings = {}
    same_as_eager(observe, lambda x: (Scaled.apply(x), x.exp().add_(1)))


def test_a_result_alone_has_its_gradient_beside_one_that_has_no_backward():
    def fn(x, scale):
        y = x * scale.clone()[:3]
        scale.add_(1)
        return x.exp().add_(1), y

    def observe(f):
        x, scale = torch.ones(3, requires_grad=True), torch.rand(4)
        return grad(f(x, scale)[1].sum(), x), scale

    same_as_eager(observe, fn)


def test_forward_mode_of_an_op_that_lacks_a_second_derivative_is_eagers():
    x, compiled = torch.linspace(-1, 1, 3), compile(F.hardsigmoid, "eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*in eager.*its backward has no derivative")
        found = [torch.func.jvp(f, (x,), (x,)) for f in (compiled, F.hardsigmoid)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_slice_of_a_weight_is_returned_without_gradients_as_in_eager(mode):
    def fn(x):
        return x * weight[: len(x)], weight[: len(x)]

    weight = torch.arange(6.0).requires_grad_()
    compiled = compile(fn, "eager", fullgraph=True)
    for size in (3, 4, 5):
        with mode():
            seen, expected = compiled(torch.ones(size)), fn(torch.ones(size))
        torch.testing.assert_close(seen, expected)
        assert [y.requires_grad for y in seen] == [y.requires_grad for y in expected]
        assert seen[1]._base is weight


def test_a_view_taken_under_no_grad_can_be_made_a_real_leaf():
    def fn(x):
        with torch.no_grad():
            view = (x * 2).requires_grad_()[1:].requires_grad_()
        return view, view.sin()

    def observe(f):
        view, sine = f(torch.ones(3))
        sine.sum().backward()
        return view.grad

    same_as_eager(observe, fn)
