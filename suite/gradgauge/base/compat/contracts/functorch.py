from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, leaf


@contract("compile", "hybrid", "repro", "watch")
def a_transform_shows_that_it_is_active() -> None:
    def inside(x: Tensor) -> Tensor:
        assert compat.transforms_active()
        return x

    torch.vmap(inside)(torch.ones(2))
    assert not compat.transforms_active()


@contract("compile", "hybrid", "dynamo")
def a_transform_wraps_its_tensors() -> None:
    def inside(x: Tensor) -> Tensor:
        assert compat.is_transformed(x)
        return x.sum()

    torch.func.grad(inside)(torch.ones(2))
    assert not compat.is_transformed(leaf())


@contract("compile")
def a_wrapped_tensor_can_be_unwrapped() -> None:
    batch = torch.randn(3, 2)

    def inside(x: Tensor) -> Tensor:
        assert len(compat.layers(x)) == 3
        with compat.outside_transforms():
            assert torch.equal(compat.one_sample(x), batch[:, 0])
        return x.sum()

    torch.vmap(torch.func.grad(inside), 1)(batch)


@contract("compile")
def nested_forward_mode_can_be_counted() -> None:
    x, seen = torch.ones(2), []

    def inside(y: Tensor) -> Tensor:
        seen.append((compat.forward_mode_depth(), compat.may_have_tangent(y)))
        return y

    torch.func.jvp(lambda y: torch.func.jvp(inside, (y,), (x,))[1], (x,), (x,))
    with forward_ad.dual_level():
        inside(forward_ad.make_dual(x, x))
        inside(x)
    assert seen == [(2, True), (1, True), (1, False)]


@contract("compile")
def a_vmap_can_be_entered_with_given_batch_dims() -> None:
    x = torch.randn(3, 2)
    result, dim = compat.restore_vmap(torch.sin, (1,), 2, "error")(x)
    assert torch.equal(result.movedim(dim, 1), x.sin())


@contract("compile")
def batched_cotangents_can_be_handed_to_vmap() -> None:
    def double(gradient: Tensor) -> Any:
        assert compat.is_legacy_batched(gradient) and compat.legacy_vmaps() == 1
        with compat.outside_transforms():
            assert compat.legacy_vmaps() == 0
        return compat.under_legacy_vmap(lambda given: [given[0] * 2], [gradient])[0]

    x = leaf()
    (y := x.clone()).register_hook(double)
    (jacobian,) = torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    assert torch.equal(jacobian, 2 * torch.eye(3))


@contract("compile")
def a_batch_can_leave_vmap_and_enter_it() -> None:
    batch = torch.randn(3, 2)

    def inside(x: Tensor) -> Tensor:
        whole = compat.whole_batch(x)
        assert compat.in_one_vmap() and whole is not None
        return compat.each_row(whole)

    assert torch.equal(torch.vmap(inside, 1)(batch), batch.T)


@contract("compile")
def a_hessian_shows_its_own_function_or_none() -> None:
    """Where it shows none, it is merely not rewritten."""

    class Asking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is Tensor.unflatten and (asked := compat.hessian_being_shaped()):
                assert asked[0] is torch.dot and asked[1][1] is point and asked[2] == 1
            return func(*args, **(kwargs or {}))

    point = torch.ones(2)
    with Asking():
        torch.func.hessian(torch.dot, 1)(torch.zeros(2), point)
