import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacrev, vmap
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradgauge.joint import compile
from gradgauge.scenarios.pinn import Helmholtz
from gradgauge.scenarios.potential import Potential, molecule


def leaf(*shape, **options):
    return torch.randn(*shape, requires_grad=True, **options)


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -2 * g


def hooked(x):
    h = x.sin()
    h.register_hook(lambda g: None if g is None else g.flip(0))
    return h * h


def partly_frozen(x):
    with torch.no_grad():
        scale = x.exp()
    return x.exp() / scale.sum() + x.detach() * x, scale


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: Reverse.apply(x).sin(),
        hooked,
        partly_frozen,
        lambda x: torch.autograd.grad((x * x + 1).sqrt().sum(), x, create_graph=True)[0],
        lambda x: F.dropout(x.sin(), 0.5) * F.dropout(x.sin(), 0.5) + torch.randn_like(x),
        lambda x: checkpoint(lambda h: F.dropout(h.sin()).square(), x, use_reentrant=False),
        lambda x: (torch.complex(x, x.cos()).log().conj() * 2j).abs(),
        lambda x: torch.linalg.cholesky(x.T @ x + torch.eye(3)),
        lambda x: torch.func.jvp(torch.sin, (x,), (x.cos(),))[1],
        lambda x: vmap(grad(lambda row: row.sin().prod()))(x) if x.numel() else x,
    ],
    ids=[
        "custom_backward",
        "hook",
        "no_grad",
        "inner_grad",
        "random",
        "checkpoint",
        "complex",
        "linalg",
        "jvp",
        "vmap_grad",
    ],
)
def test_two_orders_of_gradient_are_eagers(agrees, fn):
    agrees(fn, (leaf(4, 3),), (leaf(4, 3),), order=2, dynamic=False)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2)),
            (2, 2, 6, 6),
        ),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), (2, 3, 8)),
        pytest.param(
            lambda: nn.LSTM(3, 4),
            (2, 2, 3),
            marks=pytest.mark.xfail(torch.__version__ < "2.12", reason="torch traces it with other sizes"),
        ),
        (lambda: nn.GRU(3, 4), (2, 2, 3)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), (2, 3)),
        (lambda: nn.InstanceNorm1d(2, track_running_stats=True), (3, 2, 4)),
    ],
    ids=["conv", "transformer", "lstm", "gru", "spectral_norm", "instance_norm"],
)
def test_stock_layers_train_from_one_trace(agrees, make, shape):
    assert agrees(make(), (leaf(*shape),), (leaf(*shape),)).stats.traces == 1


@pytest.mark.parametrize("lengths", [tuple, torch.tensor])
def test_ctc_loss_takes_its_lengths_in_either_form(agrees, lengths):
    targets = torch.tensor([[1, 2, 1], [2, 2, 0]])
    agrees(
        lambda x: nn.CTCLoss()(x.log_softmax(-1), targets, lengths((6, 5)), lengths((3, 2))), (leaf(6, 2, 3),)
    )


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the op has no kernel for the CPU")
def test_experts_in_float32_need_one_trace_however_the_tokens_are_routed(agrees):
    calls = [(leaf(8, 4), leaf(3, 4, 8), torch.tensor(ends).int()) for ends in ([2, 5, 8], [4, 4, 8])]
    assert agrees(lambda x, w, ends: torch._grouped_mm(x, w, offs=ends).tanh(), *calls).stats.traces == 1


@pytest.mark.skipif(torch.__version__ < "2.9", reason="the op has no kernel for the CPU")
@pytest.mark.parametrize("rewrite", [True, False])
def test_each_row_meets_only_its_own_expert_to_any_order(rewrite):
    def by_hand(x, w, ends):
        return torch.cat([x[:4] @ w[0], x[4:] @ w[2]])

    def second(fn):
        first = torch.autograd.grad(fn(x, w, ends).sin().sum(), (x, w), create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), (x, w))

    x, w, ends = leaf(8, 4), leaf(3, 4, 8), torch.tensor([4, 4, 8]).int()
    compiled = compile(lambda x, w, ends: torch._grouped_mm(x, w, offs=ends), "eager", rewrite=rewrite)
    torch.testing.assert_close(second(compiled), second(by_hand), rtol=1e-4, atol=1e-4)
    with FlopCounterMode(display=False) as dense:
        compiled(x, w, ends)
    assert (dense.get_total_flops() >= 3 * 2 * 8 * 4 * 8) != rewrite


def test_a_deep_copy_made_in_the_call_follows_the_weights():
    def fast_weights(x):
        duplicate = copy.deepcopy(layer)
        return torch.autograd.grad(duplicate(x).square().sum(), duplicate.weight)[0] + layer.weight

    layer, x, compiled = nn.Linear(3, 2), torch.randn(4, 3), compile(fast_weights, "eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), fast_weights(x))
        nn.init.normal_(layer.weight)


def test_training_on_forces_needs_one_trace_for_all_sizes(agrees):
    stats = agrees(Potential(4, 1), molecule(6), molecule(9), molecule(5)).stats
    assert (stats.traces, stats.builds, stats.backward_runs) == (1, 2, 3)


def test_a_laplacian_loss_trains(agrees):
    agrees(Helmholtz(2, 4, 2), (torch.rand(5, 2),), dynamic=False)


def test_a_fourth_derivative_comes_from_the_same_trace(agrees):
    stats = agrees(lambda x: (x.sin() * x).exp(), (leaf(3),), order=4).stats
    assert stats.traces == 1 and stats.backward_runs >= 4


def test_an_output_outside_the_loss_poisons_nothing():
    x = torch.tensor([0.0, 4.0], requires_grad=True)
    compile(lambda x: (x * 3, x.sqrt()), "eager")(x)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_a_backward_uses_the_state_of_its_own_forward():
    scale = [2.0]
    compiled, x = compile(lambda x: (x * scale[0], x.sin()), "eager"), leaf(2)
    y, _ = compiled(x)
    scale[0] = 5.0
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_gradients_that_nobody_wants_are_not_computed():
    compiled, x = compile(mlp(), "eager"), leaf(2, 3)
    torch.autograd.grad(compiled(x).sum(), x)
    (family,) = compiled._trace_cache.families.values()
    ((trace,),) = family.traces.values()
    assert [len(backward.answers) for backward in trace.graph.backwards.values()] == [1]


def test_a_second_backward_needs_retain_graph():
    x = leaf(3)
    y = compile(torch.exp, "eager")(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 2 * x.exp())
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_an_input_changed_before_the_backward_is_an_error():
    x = leaf(3).clone()
    y = compile(torch.sin, "eager")(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place_where_eager_allows_it():
    x = leaf(2, 3)
    y, _ = compile(lambda x: (h := (x * 2).view(6), h.clone().sin()), "eager")(x)
    y += 1
    (y.sum() + _.sum()).backward()
    torch.testing.assert_close(x.grad, 2 + 2 * (2 * x).cos())


@pytest.mark.parametrize(
    "transform",
    [
        vmap,
        lambda f: vmap(grad(lambda x: f(x).square().sum())),
        lambda f: grad(lambda x: vmap(f)(x).square().sum()),
        lambda f: vmap(jacrev(jacrev(f))),
        lambda f: lambda x: torch.autograd.grad(vmap(f)(x).square().sum(), x),
    ],
    ids=["vmap", "vmap_grad", "grad_vmap", "hessian", "autograd_over_vmap"],
)
def test_transforms_apply_to_a_compiled_function(transform):
    model, x = mlp(), leaf(4, 3)
    compiled = compile(model, "eager")
    torch.testing.assert_close(transform(compiled)(x), transform(model)(x))
    assert compiled.stats.forward_runs


def test_per_sample_gradients_pass_through_functional_call():
    model, x = mlp(), torch.randn(4, 3)
    compiled = compile(model, "eager")

    def per_sample(module, scale):
        weights = {name: scale * p.detach() for name, p in model.named_parameters()}
        return vmap(grad(lambda w, row: functional_call(module, w, (row,)).sum()), (None, 0))(weights, x)

    for scale in (1, 2):
        torch.testing.assert_close(per_sample(compiled, scale), per_sample(model, scale))
    assert compiled.stats.traces == 1


def test_a_compiled_module_can_be_checkpointed():
    model, x = mlp(), leaf(2, 3)
    y = checkpoint(compile(model, "eager"), x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(model(x).sum(), x))


def test_forces_come_back_under_no_grad():
    @torch.enable_grad()
    def forces(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]

    x = torch.randn(3)
    with torch.no_grad():
        torch.testing.assert_close(compile(forces, "eager")(x), x.cos())


def dual_result(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x.detach(), x.detach().cos()))))


def forward_over_reverse(f, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.detach().cos())
        return forward_ad.unpack_dual(torch.autograd.grad(f(dual).square().sum(), dual)[0]).tangent


def jvp_of(f, x):
    return torch.func.jvp(f, (x,), (x.cos(),))


def batched(f, x):
    y = f(x)
    return torch.autograd.grad(y, x, torch.arange(24.0).view(3, *y.shape), is_grads_batched=True)


@pytest.mark.filterwarnings("error:gradgauge")
@pytest.mark.parametrize(
    "derivative",
    [
        dual_result,
        forward_over_reverse,
        jvp_of,
        torch.no_grad()(jvp_of),
        lambda f, x: torch.autograd.grad(jvp_of(f, x)[1].square().sum(), x),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
        batched,
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).square().sum(), x, vectorize=True),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    ],
    ids=[
        "dual",
        "over_reverse",
        "jvp",
        "no_grad",
        "grad_of_jvp",
        "jacfwd",
        "hessian",
        "is_grads_batched",
        "vectorised_hessian",
        "vectorised_forward_mode",
    ],
)
def test_forward_mode_and_batched_gradients_run_in_graphs(derivative):
    model, x = mlp(), leaf(4, 3)
    compiled = compile(model, "eager")
    torch.testing.assert_close(derivative(compiled, x), derivative(model, x))
    assert compiled.stats.backward_runs and not compiled.stats.eager_runs


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, g: g)
    jvp = staticmethod(lambda ctx, tangent: 3 * tangent)


@pytest.mark.parametrize(
    ("fn", "derivative"),
    [
        (lambda x: StraightThrough.apply(x) * x, jvp_of),
        (lambda x: partly_frozen(x)[0], jvp_of),
        (torch.sin, lambda f, x: torch.func.jacfwd(torch.func.jacfwd(f))(x)),
    ],
    ids=["custom_jvp", "no_grad", "nested"],
)
def test_forward_mode_that_does_not_follow_from_the_backward_runs_in_eager_and_says_so(fn, derivative):
    compiled, x = compile(fn, "eager"), torch.randn(3)
    with pytest.warns(RuntimeWarning, match="no compiled forward mode") as caught:
        for _ in range(2):
            torch.testing.assert_close(derivative(compiled, x), derivative(fn, x))
    assert len([w for w in caught if "gradgauge" in str(w.message)]) == 1
    assert (compiled.stats.eager_runs, compiled.stats.forward_runs) == (2, 0)


def test_a_cond_that_closes_over_a_weight_runs_in_eager_and_says_why(in_eager):
    weight, x = torch.randn(3, requires_grad=True), torch.ones(3)
    branches = (lambda x: x * weight), (lambda x: x + weight)
    compiled = compile(lambda x: torch.cond(x.sum() > 0, *branches, (x,)), "eager")
    in_eager(compiled, x, because="cond is a higher-order op").sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


def jvp_without_gradients(f, x):
    with torch.no_grad():
        return jvp_of(f, x)


def asks_its_input(x):
    return x.sin() if x.requires_grad else x.cos()


@pytest.mark.parametrize(
    ("fn", "derivative"),
    [
        (asks_its_input, jvp_of),
        (asks_its_input, lambda f, x: torch.func.vmap(f)(x.requires_grad_())),
        (lambda x: x.sin() if torch.is_grad_enabled() else x.cos(), jvp_without_gradients),
    ],
    ids=["tangent", "vmap", "grad_mode"],
)
def test_code_that_asks_what_requires_grad_gets_eagers_answer(fn, derivative):
    compiled, x = compile(fn, "eager"), torch.randn(3)
    with pytest.warns(RuntimeWarning, match="asks what requires grad"):
        for _ in range(2):
            torch.testing.assert_close(derivative(compiled, x), derivative(fn, x))


def test_a_reentrant_checkpoint_is_traced_through():
    model, x = mlp(), leaf(2, 3)

    def fn(x):
        return checkpoint(model, x, use_reentrant=True).sin()

    found = []
    for f in (compile(fn, "eager"), fn):
        model.zero_grad()
        f(x).sum().backward()
        found.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reparametrised", [False, True])
def test_a_rollout_differentiates_through_its_own_forces(reparametrised):
    net = mlp()
    weight = net[0].weight

    def force(x, velocity):
        return -torch.autograd.grad(net(x).sum(), x, create_graph=True)[0] - 0.1 * velocity

    def rollout(f):
        if reparametrised:
            del net[0].weight
            net[0].weight = weight.tanh()
        x, velocity = torch.ones(5, 3, requires_grad=True), torch.zeros(5, 3)
        for _ in range(4):
            x, velocity = x + 0.1 * velocity, velocity + 0.1 * f(x, velocity)
        return torch.autograd.grad(x.sum(), weight)

    torch.testing.assert_close(rollout(compile(force, "eager")), rollout(force))


@pytest.mark.parametrize(
    "op",
    [
        torch.cholesky_inverse,
        lambda x: torch.linalg.eigh(x)[0],
        lambda x: x.logcumsumexp(1),
        lambda x: x.sin()[:1].as_strided((2, 2), (1, 3)),
    ],
)
def test_an_op_with_a_forward_mode_of_its_own_gets_eagers_tangent(op):
    x, tangent = torch.randn(2, 3, 3)
    with pytest.warns(RuntimeWarning, match="does not follow from its backward"), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        found = [forward_ad.unpack_dual(f(dual)).tangent for f in (compile(op, "eager"), op)]
    torch.testing.assert_close(*found)
