from contextlib import suppress

import torch
from torch import nn

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, leaf


@contract("compile", "hybrid", "partition")
def pytrees_have_leaves_and_a_map() -> None:
    assert compat.leaves(compat.tree_map(abs, {"a": [-1, (-2,)]})) == [1, 2]


@contract("check", "compile", "hybrid", "partition")
def a_view_knows_its_base_and_its_memory() -> None:
    x = torch.ones(3)
    assert compat.view_base(x[1:]) is x and compat.view_base(x) is None
    assert compat.memory_of(x[1:]) == compat.memory_of(x) != compat.memory_of(x.clone())


@contract("check")
def a_tensor_says_whether_it_is_a_zero_without_memory() -> None:
    assert not torch.zeros(1)._is_zerotensor()


@contract()
def a_negation_can_be_a_view() -> None:
    negated = compat.negative_view(torch.ones(1))
    assert negated.is_neg() and negated.item() == -1


@contract("compile")
def many_tensors_can_be_copied_at_once() -> None:
    compat.copy_all([x := torch.zeros(1)], [torch.ones(1)])
    assert x.item() == 1


@contract("compile")
def tensor_guards_notice_a_frozen_or_resized_tensor() -> None:
    unchanged = compat.unchanged_test([leaf(3)])
    assert unchanged(leaf(3)) and not unchanged(leaf(4)) and not unchanged(leaf(3).detach())


@contract("hybrid")
def only_a_write_clears_the_mark_of_copy_on_write() -> None:
    x = torch.ones(3)
    address = x.data_ptr()
    compat.make_copy_on_write(x)
    x.sin()
    assert compat.is_copy_on_write(x)
    x.data.mul_(2)
    assert not compat.is_copy_on_write(x) and x.data_ptr() == address


@contract("check", "compile")
def a_module_keeps_its_tensors_and_hooks_in_dicts() -> None:
    module = nn.BatchNorm1d(1)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    assert "weight" in module._parameters and "running_mean" in module._buffers
    assert len(module._backward_hooks) == len(module._backward_pre_hooks) == 1


@contract("compile")
def the_hooks_of_a_module_call_can_be_set_up_by_hand() -> None:
    module, seen = nn.Tanh(), []
    module.register_full_backward_hook(lambda *_: seen.append("hook"))
    hooks = compat.module_backward_hooks(module)
    hooks.setup_output_hook(module.forward(*hooks.setup_input_hook((leaf(),)))).sum().backward()
    assert seen == ["hook"] and not any(compat.global_module_hooks())
    nn.modules.module.register_module_forward_hook(print)
    assert any(compat.global_module_hooks()) and compat.call_adds_to_forward(module)


@contract()
def a_lazy_module_can_be_initialised_without_a_call() -> None:
    compat.initialise_lazy_module(module := nn.LazyLinear(2), (torch.ones(3),), {})
    assert module.weight.shape == (2, 3)


@contract("compile")
def a_tensor_can_be_asserted_on_its_device() -> None:
    compat.assert_on_device(torch.tensor(True))
    with suppress(RuntimeError):
        compat.assert_on_device(torch.tensor(False))
        raise AssertionError
