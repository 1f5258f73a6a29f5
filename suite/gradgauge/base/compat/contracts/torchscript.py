import io
from typing import Any

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import Lacks, contract, leaf


def _gated(x: Tensor) -> Tensor:
    return x.sigmoid() * x + 1


def _script(thing: Any) -> Any:
    """From 2.16 torch keeps this function to itself."""
    script = compat.private("torch.jit._script.script")
    if not compat.is_present(script):
        raise Lacks("TorchScript")
    return script(thing)


@contract("torchscript")
def scripted_code_can_be_copied_with_a_new_executor() -> None:
    x, function, module = leaf(), _script(_gated), _script(nn.Linear(3, 3))
    assert isinstance(function, compat.ScriptFunction) and isinstance(module, compat.ScriptModule)
    assert torch.equal(compat.function_from_graph(function.name, function.graph.copy())(x), _gated(x))
    assert torch.equal(compat.load_script(io.BytesIO(module.save_to_buffer()))(x), module(x))
    recursive = compat.private("torch.jit._recursive")
    assert isinstance(recursive.concrete_type_store, recursive.ConcreteTypeStore)


@contract("torchscript")
def the_executor_differentiates_only_when_it_optimises() -> None:
    function = _script(_gated)
    with compat.unoptimised_scripts():
        assert "Differentiable" not in [function(leaf()) for _ in range(3)][-1].grad_fn.name()
    function = compat.function_from_graph("fresh", function.graph.copy())
    assert "Differentiable" in [function(leaf()) for _ in range(3)][-1].grad_fn.name()
    assert function.get_debug_state().execution_plans


@contract()
def a_scripted_module_shows_its_attributes_and_methods() -> None:
    module = _script(nn.Linear(3, 3))
    compat.fetch_script_methods(module)
    assert isinstance(module, compat.RecursiveScriptModule) and "forward" in vars(module)
    assert isinstance(module._c, compat.CppModule) and "weight" in compat.script_attributes(module._c)
    assert compat.module_of_method(module.forward).weight is module.weight


@contract("compile", "watch")
def the_calls_of_scripted_code_can_be_wrapped() -> None:
    function, module = _script(_gated), _script(nn.Tanh())
    with compat.script_calls_wrapped(lambda _: lambda called, x: type(called)):
        assert (function(leaf()), module(leaf())) == (compat.ScriptFunction, compat.ScriptMethod)
    assert isinstance(function(leaf()), Tensor)


@contract()
def a_schema_can_be_parsed() -> None:
    assert compat.parse_schema("ns::op(Tensor x) -> Tensor").arguments[0].name == "x"


@contract("fusers")
def the_profiler_shows_a_fused_kernel() -> None:
    function = _script(_gated)
    for switch in ("profiling_executor", "profiling_mode", "texpr_fuser_enabled"):
        compat.private(f"torch._C._jit_set_{switch}")(True)
    compat.private("torch._C._jit_set_te_must_use_llvm_cpu")(False)
    compat.private("torch._C._jit_override_can_fuse_on_cpu")(True)
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        for _ in range(3):
            function(leaf()).sum().backward()
    assert profile.kineto_results is not None
    names = [event.name() for event in profile.kineto_results.events()]
    assert any(name.startswith("fused_") for name in names)
    assert any(name.endswith("DifferentiableGraphBackward") for name in names)
