from typing import Any

import torch
from torch import nn

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, leaf

aten = torch.ops.aten


@contract("check", "compile", "partition")
def a_dispatch_mode_sees_each_op_of_both_passes() -> None:
    seen = []

    class Noting(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            return op(*args, **(kwargs or {}))

    with Noting():
        leaf().sin().sum().backward()
    assert {aten.sin.default, aten.cos.default} <= set(seen)


@contract("watch")
def a_mode_can_see_the_ops_that_a_kernel_calls() -> None:
    seen = []

    class Entering(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(op)
            if op is not aten.rand_like.default:
                return op(*args, **(kwargs or {}))
            with self:
                return compat.run_cpu_kernel(op, args, kwargs or {})

    x = torch.ones(3)
    with Entering():
        torch.rand_like(x)
    assert aten.uniform_.default in seen


@contract("check", "compile", "hybrid")
def an_op_has_a_schema_that_marks_its_writes() -> None:
    assert isinstance(aten.add_.Tensor, compat.OpOverload)
    assert compat.schema(aten.add_.Tensor).arguments[0].alias_info.is_write


@contract("compile")
def cond_is_a_higher_order_op() -> None:
    assert isinstance(torch.ops.higher_order.cond, compat.HigherOrderOperator)


@contract("repro")
def an_op_is_an_overload_or_a_packet() -> None:
    assert isinstance(aten.sin, compat.OPERATORS) and isinstance(aten.sin.default, compat.OPERATORS)


@contract("compile")
def the_dispatcher_lists_the_kernels_of_an_op() -> None:
    assert compat.is_composite(aten.broadcast_to.default) and not compat.is_composite(aten.sin.default)
    assert compat.has_fake_kernel(aten.sin.default)


@contract("compile")
def a_kernel_in_python_can_be_told_from_one_in_cpp() -> None:
    library = torch.library.Library("gradgauge_contract", "FRAGMENT")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    assert compat.runs_cpp_above_autograd(aten.broadcast_to.default)
    assert not compat.runs_cpp_above_autograd(torch.ops.gradgauge_contract.twice.default)


@contract("compile", "hybrid")
def torch_lists_its_decompositions() -> None:
    x = torch.randn(3)
    plainest, *_ = compat.torch_decompositions(aten.silu.default)
    torch.testing.assert_close(plainest(x), nn.functional.silu(x))


@contract("compile", "hybrid")
def autocast_shows_that_it_is_active() -> None:
    x = torch.ones(2, 2)
    assert not compat.autocast_active()
    with torch.autocast("cpu"):
        assert compat.autocast_active()
        with compat.no_autocast():
            assert (x @ x).dtype == x.dtype


@contract("compile")
def function_modes_can_be_counted_and_left() -> None:
    with torch.device("meta"):
        assert compat.function_modes() == 1
        with compat.no_function_modes():
            assert not torch.ones(1).is_meta


@contract("compile")
def what_a_graph_would_bypass_can_be_named() -> None:
    for base in (torch.overrides.TorchFunctionMode, compat.TorchDispatchMode):
        with torch.device("cpu"):
            assert compat.needing_eager() is None
            with type("Theirs", (base,), {"__module__": "elsewhere"})():
                assert compat.needing_eager() == "Theirs"
    with torch.nn.utils.parametrize.cached():
        assert compat.needing_eager() == "parametrize.cached()"


@contract("compile")
def ops_can_run_below_autograd() -> None:
    x = leaf()
    with compat.below_autograd():
        assert not x.sin().requires_grad


@contract("compile")
def idle_dropout_can_return_its_input_under_the_python_dispatcher() -> None:
    x = leaf()
    with compat.eager_composites(), compat.enable_python_dispatcher():
        assert torch.dropout(x, 0.5, False) is x


@contract("compile")
def fused_rnn_kernels_can_be_switched_off() -> None:
    with compat.native_rnn_kernels():
        assert not (torch.backends.cudnn.enabled or torch.backends.mkldnn.enabled)
    assert torch.backends.cudnn.enabled


@contract()
def grouped_products_have_a_function() -> None:
    assert compat.is_present(compat.grouped_mm)
