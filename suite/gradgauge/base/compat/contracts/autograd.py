import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, error_of, leaf


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x * 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * 2


@contract("check", "compile")
def a_hook_can_tell_that_a_backward_is_running() -> None:
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append(compat.backward_pass()))
    x.sum().backward()
    assert compat.backward_pass() == -1 < seen[0]


@contract("check", "compile", "hybrid", "dynamo")
def forward_mode_has_a_level() -> None:
    assert not compat.in_forward_mode()
    with forward_ad.dual_level():
        assert compat.in_forward_mode()


@contract("compile")
def a_hook_can_tell_whether_the_graph_is_kept() -> None:
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append(compat.graph_is_kept()))
    total = x.sum()
    total.backward(retain_graph=True)
    total.backward()
    assert seen == [True, False]


@contract("compile", "watch")
def the_inputs_of_a_running_backward_can_be_read_from_its_stack() -> None:
    x, seen = leaf(), []
    middle = x.sin()
    last = middle.cos()
    last.register_hook(
        lambda _: seen.append(
            (compat.asks_for_all_gradients(), compat.requested_edges(), compat.will_run(middle.grad_fn))
        )
    )
    torch.autograd.grad(last.sum(), middle, retain_graph=True)
    last.sum().backward()
    assert seen == [(False, {(middle.grad_fn, 0)}, True), (True, set(), True)]


@contract("compile", "watch")
def the_engine_says_that_a_node_will_not_run() -> None:
    x, other, seen = leaf(), leaf().sin(), []
    product = x * other
    product.register_hook(lambda _: seen.append(compat.will_run(other.grad_fn)))
    torch.autograd.grad(product.sum(), x)
    assert seen == [False]


@contract("compile")
def nodes_are_numbered_in_order() -> None:
    x, number, seen = leaf(), compat.next_autograd_node(), []
    node: Any = (y := x.sin()).grad_fn
    node.register_prehook(lambda _: seen.append(compat.running_autograd_node()))
    y.sum().backward()
    assert [compat.node_number(node)] == seen == [number]
    assert compat.running_autograd_node() is None


@contract("compile")
def a_node_shows_that_it_saves_its_result() -> None:
    assert compat.saves_its_result(leaf().exp())
    assert not compat.saves_its_result(leaf().sin())


@contract("compile")
def a_pack_hook_sees_a_result_with_the_newest_node() -> None:
    ages = []

    def pack(x: Tensor) -> None:
        ages.append(compat.next_autograd_node() - compat.node_number(x.grad_fn))

    with torch.autograd.graph.saved_tensors_hooks(pack, torch.clone):
        leaf().exp().sin()
    assert ages == [1, 2]


@contract("compile")
def a_write_raises_the_version() -> None:
    x = torch.ones(3)
    with torch.inference_mode():
        unversioned = torch.ones(3)
    assert compat.versions([x.add_(1), unversioned]) == [1, 0]


@contract("compile", "watch")
def a_tensor_lists_its_hooks() -> None:
    x, y = leaf(), leaf()
    assert not compat.has_hooks(x)
    x.register_hook(print)
    y.register_post_accumulate_grad_hook(print)
    assert compat.has_hooks(x) and compat.has_hooks(y)
    assert (compat.count_hooks(x), compat.count_hooks(y)) == (1, 0)


@contract("watch")
def a_queued_callback_runs_after_the_backward() -> None:
    x, seen = leaf(), []
    x.register_hook(lambda _: compat.after_backward(lambda: seen.append(x.grad is not None)))
    x.sum().backward()
    assert seen == [True]


@contract("watch")
def a_checkpoint_recomputes_under_saved_tensors_hooks() -> None:
    seen = []

    def block(x: Tensor) -> Tensor:
        seen.append(compat.is_recomputing())
        return x.sin()

    checkpoint(block, leaf(), use_reentrant=False).sum().backward()
    assert seen == [False, True]


@contract("compile")
def the_apply_below_function_makes_a_node() -> None:
    x = leaf()
    (gradient,) = torch.autograd.grad(compat.bare_apply(_Double)(x).sum(), x)
    assert gradient.tolist() == [2, 2, 2]


@contract("consistency")
def every_apply_passes_through_the_class_below_function() -> None:
    """The patch of `FrozenStops.forward`."""
    base: Any = torch.autograd.Function.__mro__[1]
    seen = []

    def apply(kind: Any, x: Tensor) -> Tensor:
        seen.append(kind)
        return super(base, kind).apply(x)

    base.apply = classmethod(apply)
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        delattr(torch.autograd.Function, "apply")
    assert _Double.apply(leaf()).requires_grad
    assert seen == [_Double]


@contract("consistency")
def forward_mode_is_off_inside_a_function() -> None:
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            assert not torch._C._is_fwd_grad_enabled()
            return x.clone()

    assert torch._C._is_fwd_grad_enabled()
    Asking.apply(leaf())


@contract("repro")
def the_apply_of_function_can_be_wrapped() -> None:
    """The patch of the minifier's recorder."""
    function: Any = torch.autograd.Function
    unbound = vars(function)["apply"]
    function.apply = classmethod(lambda kind, x: (kind, unbound.__get__(None, kind)(x)))
    kind, result = _Double.apply(leaf())
    assert kind is _Double and result.requires_grad


@contract("aliasing")
def a_write_to_a_saved_tensor_is_refused_in_known_words() -> None:
    assert compat.is_refusal_of_write(error_of(leaf().exp().add_(1).sum().backward))


@contract()
def a_second_backward_and_a_missing_derivative_are_refused_in_known_words() -> None:
    (total := leaf().exp().sum()).backward()
    assert compat.is_second_backward(error_of(total.backward))
    assert compat.lacks_derivative(error_of(torch.special.zeta(leaf(), 2).sum().backward))


@contract("compile")
def a_node_shows_its_shape_and_what_it_has_saved() -> None:
    node: Any = torch.cat([leaf().expand(2, -1)[:, :1], torch.ones(2, 3)], -1).grad_fn
    assert compat.shape_at(node, 0) == (2, 4) and compat.saved(node, "dim") % 2 == 1
    assert compat.dtype_at(node, 0) == leaf().dtype
    assert [piece.shape for piece in node(torch.ones(2, 4))] == [(2, 1), (2, 3)]


@contract("check", "compile", "watch")
def one_python_function_waits_for_every_backward() -> None:
    found: list[object] = []
    (x := leaf()).register_hook(
        lambda _: found.extend([sys._getframe(1).f_code.co_name, compat.caller_of_this_backward()])
    )
    x.sum().backward()
    assert found == ["_engine_run_backward", None]


@contract("compile")
def a_hook_goes_into_the_table_that_a_result_already_has() -> None:
    hooks, seen = compat.hooks_of(y := leaf().exp()), list[Any]()
    y.register_hook(seen.append)
    y.sum().backward()
    assert len(hooks) == len(seen) == 1
