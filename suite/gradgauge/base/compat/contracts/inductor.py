import importlib.util
import inspect
import os
import tempfile
from contextlib import suppress

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.base import compat
from gradgauge.base.compat.contracts.base import Lacks, contract, takes


@contract("compile")
def inductor_writes_its_sources_into_its_cache() -> None:
    """`repairing` patches `write`."""
    _, path = compat.inductor_codecache().write("gradgauge", "txt")
    assert path.startswith(str(compat.compiler_cache()))


@contract("dynamo")
def each_graph_cache_names_its_folder_in_one_place() -> None:
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
    from torch._inductor.codecache import FxGraphCache

    for kind, folder in ((AOTAutogradCache, "aotautograd"), (FxGraphCache, "fxgraph")):
        users = str(compat.compiler_cache() / folder)
        assert kind._get_tmp_dir_for_key("key").startswith(users)
        with compat.cold_graph_caches():
            assert not kind._get_tmp_dir_for_key("key").startswith(users)


@contract()
def a_cached_graph_is_a_folder_that_its_cache_names() -> None:
    cache = compat.private("torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache")
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        assert not compat.has_cached_graphs()
        os.makedirs(users := cache._get_tmp_dir_for_key("known"))
        assert compat.has_cached_graphs()
        with compat.cold_graph_caches(), compat.only_users_graphs():
            copied = cache._get_tmp_dir_for_key("known")
            assert copied != users and os.path.isdir(copied)
            with suppress(compat.NotCached):
                raise AssertionError(f"{cache._get_tmp_dir_for_key('unknown')} was not refused")


@contract()
def the_check_of_an_instruction_set_can_be_remembered() -> None:
    takes("torch._inductor.cpu_vec_isa.VecISA.check_build", "code")
    kind, checked = compat.private("torch._inductor.cpu_vec_isa.VecISA"), list[str]()

    def check(_: object, code: str) -> bool:
        checked.append(code)
        return True

    kind.check_build = check
    compat.share_compiler_checks()
    assert kind.check_build(None, "code") and kind.check_build(None, "code") and checked == ["code"]


@contract()
def inductor_remembers_the_hash_of_its_source() -> None:
    compat.hash_torch_once()
    assert (key := compat.inductor_codecache().torch_key)() is key()


@contract("inductor_engine")
def the_partitioner_saves_what_it_must() -> None:
    def joint(primals_1: Tensor, tangents_1: Tensor) -> list[Tensor]:
        result = primals_1.exp()
        return [result + 1, tangents_1 * result]

    graph = make_fx(joint, tracing_mode="fake")(torch.ones(3), torch.ones(3))
    assert compat.min_cut(graph, 1, lambda node: node.name == "exp") == ["exp"]


@contract("inductor_engine")
def inductor_takes_one_graph_without_aot_autograd() -> None:
    """Building one needs a C++ compiler, and takes many seconds."""
    takes("torch._inductor.compile_fx.compile_fx_inner", "gm", "example_inputs")
    takes("torch._inductor.compile_fx._recursive_joint_graph_passes", "gm")
    takes("torch._inductor.codecache.PyCodeCache.load_by_key_path", "key", "path", "attrs")
    takes("torch._inductor.codecache.PyCodeCache.write")
    takes("torch._inductor.decomposition.decompositions")
    takes("torch._inductor.virtualized.V.set_fake_mode")
    takes("torch._inductor.config.save_config_portable")
    takes("torch._inductor.config.get_config_copy")
    takes("torch._inductor.codegen.cpp.stride_at_vec_range", "index", "var", "vec_length")
    takes("torch._inductor.async_compile.AsyncCompile.cpp_pybinding", "argtypes", "source_code")
    takes("torch._inductor.async_compile.AsyncCompile.wait", "scope")
    bindings = compat.inductor_codecache().CppPythonBindingsCodeCache.suffix_template
    filled = bindings.format(arg_len=0, call_entry_func="", entry_func="kernel", extra_parse_arg="")
    assert " parse_arg(" in filled and "PyInit_kernel(" in filled
    takes("torch._guards.TracingContext", "fake_mode")
    takes("torch._guards.detect_fake_mode")
    takes("torch._guards.tracing")


@contract("aot_inductor")
def aot_inductor_checks_its_inputs_under_a_variable() -> None:
    """An exported package has both names defined away around these checks."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    source = inspect.getsource(CppWrapperCpu.generate_input_output_runtime_checks)
    assert "getenv(" in source and "__check_inputs_outputs" in source
    takes("torch._inductor.graph.GraphLowering.codegen")
    takes("torch.fx.experimental.symbolic_shapes.ShapeEnv.suppress_guards")
    takes("torch._inductor.aoti_compile_and_package", "package_path", "inductor_configs")
    takes("torch._inductor.aoti_load_package")


@contract("cudagraphs")
def cuda_graphs_have_a_manager() -> None:
    takes("torch._inductor.cudagraph_trees.get_manager", "create_if_none_exists")


@contract("onnxruntime_engine")
def the_onnx_exporter_translates_one_graph() -> None:
    if not importlib.util.find_spec("onnxscript"):
        raise Lacks("onnxscript")
    exporter = "torch.onnx._internal.exporter"
    takes(f"{exporter}._core._translate_fx_graph", "graph_like", "owned_graphs", "lower", "registry")
    takes(f"{exporter}._core.TorchTensor", "name")
    takes(f"{exporter}._ir_passes.add_opset_imports")
    takes(f"{exporter}._registration.ONNXRegistry.from_torchlib")


@contract("compile", "watch")
def inductors_threads_can_be_told_from_the_users() -> None:
    from torch._inductor.async_compile import AsyncCompile

    assert AsyncCompile.pool.cache_info() and isinstance(compat.compiler_threads(), set)
