"""Graphs traced on fake CUDA tensors go through TensorRT's lowering and builder, and run on the CPU."""

import dataclasses
from importlib.util import find_spec

import pytest
import torch
from torch import nn

from fake_cuda import (
    SCENARIOS,
    attention_as_on_gpu,
    cuda_attention_on_cpu,
    moved_to_cpu,
    tiny_case,
    traced_on_gpu,
    whole_step,
)
from gradgauge.case import Case
from gradgauge.engines.eager import EagerEngine
from gradgauge.engines.segmented.nodes import op_name
from gradgauge.engines.tensorrt import TensorRTEngine
from planting import leaf
from tensorrt_on_cpu import tensorrt_on_cpu

pytestmark = pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs torch-tensorrt-rtx")


@pytest.fixture
def cuda_attention():
    with cuda_attention_on_cpu():
        yield


def assert_close(got, expected):
    torch.testing.assert_close(list(got), list(expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, None) for name in SCENARIOS),
        ("per_sample_keyed", "forces"),
        ("warmup_switch", "identical_boxes"),
    ],
)
def test_a_scenarios_whole_step_builds_as_one_engine_and_keeps_its_values(name, variant):
    step, tensors = whole_step(tiny_case(name, variant))
    split, _, plans = TensorRTEngine().plan_all(moved_to_cpu(traced_on_gpu(step, tensors)))
    assert (len(plans), dict(split.refusals)) == (1, {})
    assert len(plans[0].blob) > 1000
    assert_close(split.graph(*(tensor.detach() for tensor in tensors)), step(*tensors))


def test_cudas_fused_dropout_draws_in_pytorch_and_the_rest_builds():
    step, tensors = whole_step(Case(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), (leaf(3, 4),)))
    graph = moved_to_cpu(traced_on_gpu(step, tensors))
    tensors = [tensor.detach() for tensor in tensors]
    torch.manual_seed(1)
    expected = graph(*tensors)
    split, _, plans = TensorRTEngine().plan_all(graph)
    assert "aten.native_dropout.default" in map(op_name, split.refusals)
    assert sum(plan is not None for plan in plans) == 1
    torch.manual_seed(1)
    assert_close(split.graph(*tensors), expected)


def masked_attention(*, trained, causal=False):
    mask = torch.randn(5, 5).masked_fill(torch.eye(5).bool().roll(1, 0), -torch.inf)
    mask[3] = -torch.inf
    tensors = [x.requires_grad_(trained) for x in (*torch.randn(3, 2, 2, 5, 8).unbind(), mask)]
    return whole_step(Case(lambda *given: attention_as_on_gpu(*given, causal=causal), tuple(tensors)))


@pytest.mark.parametrize(("trained", "causal"), [(False, False), (True, False), (True, True)])
def test_masked_attention_keeps_its_mask(cuda_attention, trained, causal):
    step, tensors = masked_attention(trained=trained, causal=causal)
    graph, given = moved_to_cpu(traced_on_gpu(step, tensors)), [tensor.detach() for tensor in tensors]
    with TensorRTEngine().library():
        assert_close(TensorRTEngine().lower(graph)(*given), step(*tensors))
    with tensorrt_on_cpu():
        built = TensorRTEngine().build(graph, given)
        assert built.in_torch == ()
        assert_close(built.run(given), step(*tensors))


@pytest.mark.parametrize("trained", [False, True])
def test_attention_that_stays_in_pytorch_keeps_its_mask_and_gets_it_aligned(cuda_attention, trained):
    step, tensors = masked_attention(trained=trained)
    graph, given = moved_to_cpu(traced_on_gpu(step, tensors)), [tensor.detach() for tensor in tensors]
    kept = [f"aten._scaled_dot_product_efficient_attention{way}" for way in ("", "_backward")]
    with tensorrt_on_cpu():
        built = TensorRTEngine(torch_executed_ops=kept).build(graph, given)
        assert f"{kept[0]}.default" in built.in_torch
        assert_close(built.run(given), step(*tensors))


def test_the_eager_engine_aligns_a_mask_that_was_saved_densely(cuda_attention):
    def attend(*tensors):
        return torch.ops.aten._scaled_dot_product_efficient_attention(*tensors, False)[:1]

    tensors = [*torch.randn(3, 1, 2, 5, 8), torch.randn(1, 2, 5, 5)]
    built = EagerEngine().build(moved_to_cpu(traced_on_gpu(attend, tensors)), tensors)
    assert_close(built.run(list(tensors)), [nn.functional.scaled_dot_product_attention(*tensors)])


def test_arithmetic_on_a_0d_cpu_tensor_stays_on_the_cpu():
    def scaled(x, scale):
        return x * (doubled := scale * 2), doubled

    engine = TensorRTEngine()
    with engine.library():
        graph = traced_on_gpu(scaled, [torch.ones(3), torch.ones(())], stay_on_cpu=[1])
        split = engine.split(engine.lower(graph))
    assert [(block.in_engine, block.nodes[-1].meta["val"].device.type) for block in split.blocks] == [
        (False, "cpu"),
        (True, "cuda"),
    ]


# What each setting that can change a result must be, for an engine to give eager's values.
FAITHFUL = {"attn_bias_is_causal": False, "disable_tf32": True, "use_fp32_acc": True}
FAITHFUL |= dict.fromkeys(("enable_autocast", "sparse_weights", "strip_engine_weights"), False)
FAITHFUL |= dict.fromkeys(("truncate_double", "assume_dynamic_shape_support"), False)
FAITHFUL |= dict.fromkeys(("enable_experimental_decompositions", "decompose_attention"), False)
# These choose how and where to build, or apply only under a setting that is off.
HARMLESS = """autocast_ cache_built_engines cpu_memory_budget device dla_ dynamically_allocate_resources
    enable_cross_compile_for_windows enable_resource_partitioning enable_weight_streaming engine_capability
    fallback_data_dependent_ops hardware_compatible immutable_weights l2_limit_for_tiling lazy_engine_init
    max_aux_streams min_block_size num_avg_timing_iters offload_module_to_cpu optimization_level
    pass_through_build_failures refit_identical_engine_weights require_full_compilation reuse_cached_engines
    tiling_optimization_level timing_cache_path torch_executed_ops use_distributed_mode_trace
    dryrun use_fast_partitioner version_compatible workspace_size"""


def test_every_setting_of_the_library_is_known_to_keep_eagers_values():
    engine = TensorRTEngine()
    with engine.library():
        settings = engine.compilation_settings()
    names = [field.name for field in dataclasses.fields(settings)]
    assert {
        name: getattr(settings, name) for name in names if not name.startswith(tuple(HARMLESS.split()))
    } == FAITHFUL


def test_the_stock_route_keeps_the_librarys_own_defaults():
    with TensorRTEngine().library():
        assert TensorRTEngine().as_shipped({}).compilation_settings().attn_bias_is_causal
