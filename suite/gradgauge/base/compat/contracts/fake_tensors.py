from typing import Any

import sympy
import torch

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, error_of, leaf


@contract("compile")
def autograd_runs_on_fake_tensors_of_symbolic_size() -> None:
    mode = compat.new_fake_mode()
    size = compat.new_size(mode, "n", 5)
    with compat.faking(mode):
        x = torch.empty(size, requires_grad=True)
        (gradient,) = torch.autograd.grad(x.sin().sum(), compat.gradient_edge(x))
    assert isinstance(gradient, compat.FakeTensor)
    assert compat.expression(gradient.shape[0]) == compat.symbol_of(size)
    assert compat.example_of(gradient.shape[0]) == 5


@contract("compile")
def a_view_taken_under_no_grad_requires_grad_and_accumulates_none() -> None:
    with compat.faking(mode := compat.new_fake_mode()), torch.no_grad():
        x = torch.empty(compat.new_size(mode, "n", 5), requires_grad=True)
        view = x[1:]
    assert view.requires_grad and compat.accumulates_grad(x) and not compat.accumulates_grad(view)


@contract()
def an_op_that_needs_fixed_sizes_says_so_in_known_words() -> None:
    with compat.faking(mode := compat.new_fake_mode()):
        x = torch.empty(compat.new_size(mode, "n", 5))
        assert compat.needs_fixed_sizes(error_of(x.is_nonzero))


@contract("compile")
def a_fake_tensor_has_no_address() -> None:
    with compat.faking(compat.new_fake_mode()):
        assert error_of(torch.ones(1).data_ptr)


@contract("compile")
def a_fake_tensor_gains_only_known_attributes() -> None:
    with compat.faking(compat.new_fake_mode()):
        x = torch.empty(3, dtype=torch.bool)
        before = set(vars(x))
        x.nonzero(), x.sum().item(), x.logical_not_()
    assert all(map(compat.is_fake_attribute, set(vars(x)) - before))


@contract("compile")
def a_fake_tensor_can_pass_for_a_parameter() -> None:
    compat.mark_as_parameter(x := compat.new_fake_mode().from_tensor(leaf()))
    assert isinstance(x, torch.nn.Parameter)


@contract("onnxruntime_engine")
def a_meta_tensor_can_become_a_fake_one() -> None:
    fake = compat.fake_tensor(compat.FakeTensorMode(), torch.empty(2, 3, device="meta"), torch.device("cpu"))
    assert fake.device.type == "cpu" and compat.tensor_metadata(fake).shape == (2, 3)


@contract("compile")
def every_test_of_a_size_leaves_an_assumption() -> None:
    mode, noted = compat.new_fake_mode(), list[sympy.Basic]()
    size: Any = compat.new_size(mode, "n", 6)
    with compat.noting_size_guards(mode, noted.append):
        assert size > 4 and size % 3 == 0
    assumed = sympy.And(*compat.assumptions(mode))
    assert [bool(assumed.subs(compat.symbol_of(size), n)) for n in (3, 6, 7, 9)] == [False, True, False, True]
    assert len(noted) == 2


@contract("compile", "hybrid")
def an_expression_of_sizes_can_be_computed_and_printed() -> None:
    size: Any = compat.new_size(compat.new_fake_mode(), "n", 5)
    symbol, half = compat.symbol_of(size), compat.expression((size + 1) // 2)
    assert compat.compute(half, {symbol: 9}) == eval(compat.python_source(half), {symbol.name: 9}) == 5
    assert compat.compute(compat.expression(size / 2), {symbol: 9}) == 4.5


@contract("compile")
def the_comparisons_of_sizes_can_be_patched() -> None:
    """The patch of `noted_comparisons`."""
    for kind in (torch.SymInt, torch.SymFloat):
        assert {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")} <= set(vars(kind))
    torch.SymInt.__lt__ = lambda *_: "patched"  # type: ignore[method-assign, assignment]
    assert (compat.new_size(compat.new_fake_mode(), "n", 5) < 3) == "patched"
