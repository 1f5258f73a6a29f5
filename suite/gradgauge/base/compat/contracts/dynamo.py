import copy
import functools
import inspect
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import Lacks, contract, leaf, takes


def _sine(x: Tensor) -> Tensor:
    return x.sin()


def _compile(fn: Any, **options: Any) -> Any:
    return torch.compile(fn, backend="eager", **options)


@contract("check")
def graph_caches_can_be_hidden() -> None:
    before = compat.private("torch.compiler.config.cache_key_tag")
    with compat.cold_graph_caches():
        assert compat.private("torch.compiler.config.cache_key_tag") != before


@contract()
def a_cond_calls_dynamo_under_a_forced_stance() -> None:
    weight, x = leaf(), leaf()
    (((owner, name), around),) = compat.stance_for_higher_order_ops().items()
    with torch.compiler.set_stance("force_eager"), patch.object(owner, name, around):
        result = torch.cond(x.sum() > 0, lambda x: x * weight, lambda x: x + weight, (x,))
    assert len(result.grad_fn.next_functions) >= 2  # the weight is among its inputs


@contract("check")
def a_compiled_function_can_be_told_from_a_disabled_one() -> None:
    assert compat.is_compiled(_compile(_sine)) and not compat.is_compiled(torch.compiler.disable(_sine))


@contract()
def the_compile_of_a_module_can_be_repeated_on_its_copy() -> None:
    module: Any = nn.Tanh()
    module.compile(backend="eager")
    compat.compile_alike(module, duplicate := copy.deepcopy(module))
    assert compat.compiled_target(compat.context_and_function(duplicate._compiled_call_impl)[1]) is duplicate


@contract()
def a_config_lists_its_changed_settings() -> None:
    """They travel with a case to its worker."""
    with compat.dynamo_config.patch(recompile_limit=77):
        assert compat.dynamo_config._get_dict(skip_default=True)["recompile_limit"] == 77


@contract("watch")
def a_compiled_function_keeps_its_arguments_in_its_closure() -> None:
    context, fn = compat.context_and_function(compiled := _compile(_sine, dynamic=True))
    assert compat.compiled_target(fn) is _sine
    assert compat.compile_arguments(context) == ("eager", {"dynamic": True})
    assert compat.is_compile_wrapper(compiled) and not compat.is_compile_wrapper(_sine)
    module = nn.Tanh()
    assert compat.compiled_target(compat.context_and_function(_compile(module).forward)[1]) is module


@contract("watch")
def every_compiled_function_can_be_replaced_by_a_wrapper() -> None:
    made = []

    def wrapped(compiled: Any) -> Any:
        made.append(wrapper := functools.wraps(compiled)(lambda x: compiled(x)))
        compat.stand_in_for_compiled(wrapper)
        return wrapper

    compat.on_torch_compile(wrapped)
    assert [_compile(_sine), _compile(nn.Tanh()).forward] == made
    assert all(map(compat.is_compile_wrapper, made))


@contract("watch")
def dynamo_announces_each_compile_and_counts_its_graphs() -> None:
    is_first = []

    def broken(x: Tensor) -> Tensor:
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compat.on_compile_start(lambda *_: is_first.append(compat.is_compiling_first_frame()))
    _compile(broken)(leaf())
    assert is_first == [True, False] and compat.graphs_compiled() == 2


@contract("watch")
def dynamo_can_be_told_to_skip_a_frame() -> None:
    def skipped() -> tuple[bool, bool]:
        return torch.compiler.is_dynamo_compiling(), compat.dynamo_callback() is not None

    compat.skip_frames_of(skipped)
    assert _compile(skipped)() == (False, True) and compat.dynamo_callback() is None


@contract("hybrid", "partition")
def a_dynamo_graph_shows_its_weights_and_their_values() -> None:
    inputs = []

    def backend(graph: torch.fx.GraphModule, _: Any) -> Any:
        inputs.extend(graph.graph.find_nodes(op="placeholder"))
        return graph

    module = nn.BatchNorm1d(3).eval()
    with compat.strict_dynamo_guards():
        torch.compile(lambda x: module(x), backend=backend)(leaf(2, 3))
    shapes = sorted((compat.is_weight(node), compat.example_value(node).shape) for node in inputs)
    assert shapes == [(False, (2, 3)), *[(True, (3,))] * 4]


@contract("partition")
def dynamo_raises_one_kind_of_error() -> None:
    try:
        _compile(lambda: torch._dynamo.graph_break(), fullgraph=True)()
    except compat.CaptureError:
        return
    raise AssertionError("a graph break was not refused")


@contract("dynamo")
def a_named_backend_can_be_wrapped_and_its_backward_found() -> None:
    real = torch._TorchCompileWrapper("aot_eager", None, {}, None)
    with compat.dynamo_config.patch(recompile_limit=64):
        result = torch.compile(_sine, backend=lambda graph, inputs: real(graph, inputs))(leaf())
    assert result.grad_fn and result.grad_fn.name().startswith("CompiledFunction")
    assert real.compiler_name == "aot_eager" and compat.dynamo_counters["frames"]["total"] == 1
    takes("torch._TorchCompileInductorWrapper", "mode", "options", "dynamic")
    takes("torch._inductor.config.fallback_random")


@contract("compiled_autograd")
def compiled_autograd_hands_over_each_backward() -> None:
    x, graphs = leaf(), []

    def compiler(graph: torch.fx.GraphModule) -> Any:
        graphs.append(graph)
        return _compile(graph)

    with compat.private("torch._dynamo.compiled_autograd._enable")(compiler, dynamic=False):
        x.sin().sum().backward()
    assert len(graphs) == 1 and x.grad is not None and torch.allclose(x.grad, x.cos())


@contract("precompile")
def precompile_captures_into_files_and_names_its_graphs() -> None:
    """Capturing needs a C++ compiler, and takes many seconds."""
    if not hasattr(getattr(torch.compiler, "precompile", None), "DynamoTracer"):
        raise Lacks("torch.compiler.precompile with Dynamo")
    takes("torch.compiler.precompile.capture", "artifact_path", "cache_path", "tracer", "mode", "options")
    takes("torch.compiler.precompile.DynamoTracer", "dynamic")
    takes("torch.compiler.precompile.load", "artifact_path", "cache_path")
    assert "## Call CompiledFxGraph" in inspect.getsource(compat.private("torch._inductor.output_code"))
