import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import contract, leaf


@contract("compile", "watch")
def a_thread_can_step_out_of_its_modes_and_back_in() -> None:
    def inside(x: Tensor) -> Tensor:
        with compat.isolated():
            assert not compat.transforms_active()
        assert compat.transforms_active()
        return x

    torch.vmap(inside)(torch.ones(2))
    with compat.FakeTensorMode(), torch.inference_mode():
        with compat.isolated():
            assert torch.ones(1).item() == 1 and not torch.is_inference_mode_enabled()
        assert isinstance(torch.ones(1), compat.FakeTensor)


@contract("compile", "watch")
def saved_tensors_hooks_can_be_set_aside() -> None:
    packed: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: packed[0]):
        with compat.without_saved_tensors_hooks():
            assert not compat.has_saved_tensors_hooks()
            leaf().sin()
        assert compat.has_saved_tensors_hooks() and not packed
        leaf().sin()
    assert packed


@contract("watch")
def a_tracer_shows_that_it_is_active() -> None:
    assert compat.what_is_tracing() is None
    with compat.FakeTensorMode():
        assert compat.what_is_tracing() == "a tracer"


@contract("compile")
def the_registry_of_divergences_can_be_read() -> None:
    assert compat.kl_registrations() != hash(())
