"""Doubting eager: hand-written derivatives with a fault, and gradients that are stopped on purpose."""

import pytest
import torch
from torch import nn

from gradgauge import Case
from planting import judged, leaf


def doubted(fn, *args):
    return judged(fn, args, "eager", "consistency")


def cube(backward=lambda g, x: 3 * g * x**2, jvp=lambda t, x: 3 * t * x**2):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

        @staticmethod
        def jvp(ctx, tangent):
            return jvp(tangent, *ctx.saved_tensors)

    return lambda x: Cube.apply(x)


def as_flat_memory(gradient, x):
    """A kernel that forgot `contiguous`."""
    if gradient.untyped_storage().nbytes() >= x.numel() * gradient.element_size():
        gradient = gradient.as_strided(x.shape, (x.shape[1], 1))
    return 3 * gradient * x**2


@pytest.mark.parametrize(
    ("fn", "where"),
    [
        (cube(backward=lambda g, x: 3.01 * g * x**2), "the derivative in reverse mode"),
        (cube(backward=as_flat_memory), "cotangents, against dense memory"),
        (cube(jvp=lambda t, x: 2 * t * x**2), "the derivative in forward mode"),
        (cube(backward=lambda g, x: 3 * g * x * x.detach()), "second derivative"),
    ],
    ids=["factor", "contiguous", "jvp", "second order"],
)
def test_a_planted_fault_is_found(fn, where):
    cell = doubted(fn, leaf(4, 3))
    assert cell.verdict == "wrong" and where in cell.detail


@pytest.mark.parametrize(
    "fn",
    [
        cube(),
        nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2), nn.Softmax(-1)),
        lambda x: x.as_strided((2, 2), (1, 2), 1).sin(),
    ],
    ids=["a right Function", "kinks and dropout", "as_strided"],
)
def test_right_derivatives_raise_no_alarm(fn):
    cell = doubted(fn, leaf(4, 3))
    assert cell.verdict == "ok", cell.detail


class RoundThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


def without_grad(x):
    with torch.no_grad():
        scale = x.norm()
    return x.sin() / scale


def written_without_grad(x):
    y = x.sin()
    with torch.no_grad():
        y.mul_(2)
        y[0] = y[1]
    return y * y


def hooked(x):
    y = x.sin()
    y.register_hook(lambda gradient: gradient * 5)
    return y * x


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: x * x.detach().exp(), "detach"),
        (without_grad, "no_grad"),
        (written_without_grad, "no_grad"),
        (lambda x: RoundThrough.apply(x * 4).sin(), "RoundThrough"),
        (hooked, "a hook"),
        (lambda x: torch.normal(x, 1.0) * x, "normal"),
        (lambda x: nn.functional.gumbel_softmax(x, hard=True) * x, "detach"),
        (
            lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
            "fake_quantize_per_tensor_affine",
        ),
    ],
)
def test_a_stop_on_purpose_is_a_note_that_names_the_op(fn, op):
    cell = doubted(fn, leaf(4, 3))
    assert cell.verdict == "ok", cell.detail
    assert any(f"{op} at test_consistency.py" in note for note in cell.notes)


def test_a_stop_is_known_even_where_reverse_mode_refuses():
    def fn(x):
        frozen = x.sin().detach()
        y = x * frozen
        frozen.mul_(2)
        return y

    assert not doubted(fn, leaf(4, 3)).verdict.is_fault


def test_an_argument_that_is_written_to_is_not_expanded():
    def fn(x, scratch):
        scratch[1] = 0
        return x.sin() * scratch

    cell = doubted(fn, leaf(4, 3), torch.randn(4, 3))
    assert cell.verdict == "ok", cell.detail


def test_a_stop_does_not_excuse_a_fault_beside_it():
    faulty = cube(backward=lambda g, x: 2 * g * x**2)
    assert doubted(lambda x: faulty(x) * x.detach(), leaf(4, 3)).verdict == "wrong"


def test_a_function_that_is_the_identity_only_nearby_is_judged():
    class Relu(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.relu())
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    assert doubted(lambda x: Relu.apply(x), torch.rand(4).add(1).requires_grad_()).verdict == "wrong"


def test_a_reference_function_is_held_against_the_cases_own():
    assert doubted(Case(cube(), (leaf(4),), reference=lambda x: x * x * x)).verdict == "ok"
    cell = doubted(Case(cube(), (leaf(4),), reference=lambda x: x * x * x.detach()))
    assert cell.verdict == "wrong" and "Case.reference" in cell.detail


def test_a_compiler_is_not_judged_by_it():
    assert judged(torch.sin, (leaf(4),), "aot_eager", "consistency").verdict == "inconclusive"


@pytest.mark.parametrize("seed", range(3))
def test_a_derivative_that_cancels_at_every_order_is_no_fault(seed):
    torch.manual_seed(seed)
    x = torch.randn(5, 7)
    assert not doubted(lambda shift: nn.functional.layer_norm(x + shift, (7,)), leaf(5, 1)).verdict.is_fault


def test_a_function_whose_apply_was_bound_beforehand_is_no_stop():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return 2 * ctx.saved_tensors[0] * gradient

    square = Square.apply
    cell = doubted(lambda x: square(x), leaf(4))
    assert cell.verdict == "ok" and not any("no_grad" in note for note in cell.notes), cell.detail


def test_a_wave_that_is_shorter_than_float32s_steps_is_no_fault():
    cell = doubted(lambda x: x + (x * 3e4).sin() / 3e4, leaf(4, 4))
    assert cell.verdict == "ok", cell.detail


def test_a_fault_that_only_float32_has_is_found():
    cell = doubted(cube(backward=lambda g, x: (4 if x.dtype == torch.float32 else 3) * g * x**2), leaf(4, 3))
    assert cell.verdict == "wrong" and "float64" not in cell.detail


def test_a_tie_with_a_stopped_value_is_no_fault():
    def fn(x):
        return torch.stack([x, x.detach()]).max(0).values[0, 0] + x

    assert not doubted(fn, leaf(2, 2)).verdict.is_fault


class SharedKeys(torch.nn.Module):
    """The second layer reads what the first left in a dict, unless each makes its own."""

    def __init__(self, shares):
        super().__init__()
        self.shares, self.keys = shares, torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(2))

    def layer(self, h, number, shared):
        if not (number and self.shares):
            shared["keys"] = self.keys[number](h)
        return (h * shared["keys"]).tanh() + h.detach().sin()

    def forward(self, h):
        shared = {}
        for number in range(2):
            h = torch.utils.checkpoint.checkpoint(self.layer, h, number, shared, use_reentrant=True)
        return h


@pytest.mark.parametrize(("shares", "verdict"), [(False, "ok"), (True, "wrong")])
def test_a_reentrant_checkpoint_is_doubted_only_where_it_loses_a_gradient(shares, verdict):
    assert judged(SharedKeys(shares), (leaf(2, 3),), probe="consistency").verdict == verdict


def test_a_gradient_that_is_scaled_by_frequency_is_meant_to_be():
    cell = judged(
        torch.nn.Embedding(5, 3, scale_grad_by_freq=True), (torch.randint(5, (12,)),), probe="consistency"
    )
    assert cell.verdict == "ok" and "scale_grad_by_freq" in cell.notes[-1]


def test_a_second_derivative_must_be_finite_at_the_given_point_if_it_exists_there():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * 2 * torch.where(x == 0, x, x * x / x)

    def verdict(fn):
        return judged(fn, (torch.tensor([0.0, 1.0], requires_grad=True),), probe="consistency")

    assert "at the case's own values" in verdict(Square.apply).detail
    assert verdict(lambda x: x.abs() ** 1.5).verdict == "ok"


class SkewedSlope(torch.autograd.Function):
    """3x^2, whose second derivative is wrong. As a backward, it spoils only the third of the function."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 3 * x**2

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return g * (12 * x - 6 * x.detach())


@pytest.mark.parametrize("has_own_fault", [False, True])
def test_a_known_fault_of_torchs_is_named_and_hides_no_other(has_own_fault, monkeypatch):
    plain = torch.layer_norm
    skewed = cube(lambda g, x: g * SkewedSlope.apply(x))
    # The same values and gradient, and a wrong second derivative.
    planted = cube(lambda g, x: 3 * g * x * x.detach())
    monkeypatch.setattr(torch, "layer_norm", lambda x, *rest: plain(x + planted(x) - x**3, *rest))
    cell = doubted(lambda x: nn.functional.layer_norm(skewed(x) if has_own_fault else x, [4]), leaf(3, 4))
    assert cell.verdict == "wrong" and "known fault of torch's layer_norm" in cell.evidence["known_fault"]
    assert ("third derivative" in cell.detail and "known" not in cell.detail) == has_own_fault


def test_gradcheck_finds_and_names_a_checkpoint_that_loses_a_gradient():
    assert judged(SharedKeys(False), (leaf(2, 3),), probe="gradcheck").verdict == "ok"
    cell = judged(SharedKeys(True), (leaf(2, 3),), probe="gradcheck")
    assert cell.verdict == "wrong" and "reverse mode for h " in cell.detail


def test_a_cast_to_float32_does_not_hide_a_small_fault():
    skewed = cube(lambda g, x: 3.003 * g * x**2)
    cell = judged(lambda x: skewed(x).float().logsumexp(0), (leaf(6),), probe="gradcheck")
    assert cell.verdict == "wrong"


def test_a_checkpoint_that_is_not_reentrant_is_judged():
    def fn(x):
        return torch.utils.checkpoint.checkpoint(torch.tanh, x, use_reentrant=False)

    assert judged(fn, (leaf(3),), probe="gradcheck").verdict == "ok"
