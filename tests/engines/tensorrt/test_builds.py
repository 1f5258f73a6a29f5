"""Real TensorRT engines, built with no GPU. Only the tests marked `cuda` execute one."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import gradgauge
from gradgauge.case import Case
from gradgauge.engines.segmented import TensorSpec
from gradgauge.engines.tensorrt import TensorRTEngine
from gradgauge.errors import UsageError
from gradgauge.hybrid import Hybrid
from gradgauge.scenarios import finetune_head, force_training, forces

pytestmark = pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs torch-tensorrt-rtx")


def frozen_forces():
    return forces.case(atoms=4, width=8, layers=1, frozen=True)


def thawed_forces():
    return forces.case(atoms=4, width=8, layers=1)


def training_on_forces():
    return force_training.case(atoms=4, width=8, layers=1)


def conv_net():
    stem = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    top = nn.Conv2d(4, 4, 3, groups=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    return Case(nn.Sequential(*stem, *top), (torch.randn(2, 3, 16, 16),))


def transformer_block():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
    return Case(block, (torch.randn(2, 5, 8),))


def specs(tensors):
    return [TensorSpec(tuple(tensor.shape), tensor.dtype) for tensor in tensors]


def assert_builds(segments):
    for segment in segments:
        if segment.target == "engine":
            plan = segment.build()
            assert len(plan.blob) > 1000
            assert list(plan.inputs.values()) == specs(segment.example_inputs)
            assert list(plan.outputs.values()) == specs(segment(*segment.example_inputs))


@pytest.mark.parametrize("make", [thawed_forces, training_on_forces, conv_net, transformer_block])
def test_forward_and_backward_build_with_95_percent_of_their_ops(make):
    split = gradgauge.partition(make())
    assert list(split.graphs) == ["forward", "backward"]
    for segments in split.graphs.values():
        traced = [segment for segment in segments if segment.block != "outside"]
        in_engine = sum(len(segment.ops) for segment in traced if segment.target == "engine")
        assert in_engine >= 0.95 * sum(len(segment.ops) for segment in traced)
        # Around the graphs, PyTorch only writes buffers back and gives results eager's layout.
        outside = {op.split(".")[1] for segment in segments if segment not in traced for op in segment.ops}
        assert outside <= {"clone", "detach", "permute", "_foreach_copy_"}
    assert_builds(split.segments)


def test_energy_and_forces_build_as_one_engine():
    split = gradgauge.partition(frozen_forces())
    assert [segment.target for segment in split.segments] == ["engine"]
    assert_builds(split.segments)


def test_a_frozen_trunk_builds_as_one_engine():
    trunk, head = gradgauge.partition(finetune_head.case(1, 32), route="hybrid").graphs["forward"]
    assert trunk.ops.count("aten.convolution.default") == 20
    assert (trunk.target, trunk.needs_grad, head.target, head.needs_grad) == ("engine", False, "torch", True)
    assert_builds([trunk])


def planned(fn, *inputs, **options):
    split, _, plans = TensorRTEngine(**options).plan_all(make_fx(fn, tracing_mode="fake")(*inputs))
    return split, [plan for plan in plans if plan]


def test_a_repeated_value_and_a_scalar_come_out_as_the_graph_has_them():
    _, [plan] = planned(lambda x: ((y := x @ x), y.clone(), y.sum() * 2), torch.rand(3, 3))
    assert [spec.shape for spec in plan.outputs.values()] == [(3, 3), (3, 3), ()]


def test_tf32_is_off_unless_asked_for():
    built = [
        planned(lambda x: (x @ x,), torch.rand(3, 3), **options)[1][0] for options in ({}, {"tf32": True})
    ]
    assert [plan.settings["disable_tf32"] for plan in built] == [True, False]


def test_float64_is_refused():
    x = torch.rand(3, dtype=torch.float64)
    with pytest.raises(UsageError, match="no float64"):
        TensorRTEngine().build(make_fx(lambda x: (x.exp(),), tracing_mode="fake")(x), [x])


def test_a_float64_step_in_a_float32_model_stays_in_pytorch():
    split, plans = planned(lambda x: (x.exp().double().sum(),), torch.rand(3))
    assert len(plans) == 1
    assert set(split.refusals.values()) == {"TensorRT has no float64"}


@pytest.mark.cuda
@pytest.mark.parametrize("make", [training_on_forces, conv_net, transformer_block])
def test_gradients_through_the_engines_agree_with_eager(make):
    case = make()
    gradgauge.assert_gradients(
        case.fn, case.args, backends=["joint_tensorrt"], probes=["first_order"], device="cuda"
    )


@pytest.mark.cuda
def test_a_frozen_trunk_runs_in_the_engine():
    case = finetune_head.case(1, 32)
    model, images = case.fn.cuda(), case.args[0].cuda()
    hybrid = Hybrid(model, "tensorrt")
    torch.testing.assert_close(hybrid(images), model(images), atol=1e-2, rtol=1e-2)
    assert hybrid.engine_runs == 1


def test_standard_tensorrt_keeps_its_tuning_for_the_next_build(tmp_path, monkeypatch):
    segment = gradgauge.partition(nn.Linear(3, 3), (torch.randn(2, 3),)).forward_0_engine
    interpreter = sys.modules["torch_tensorrt.dynamo.conversion._TRTInterpreter"]
    for method in ("_create_timing_cache", "_save_timing_cache"):  # each does nothing in the RTX flavour
        real = getattr(interpreter.TRTInterpreter, method)
        standard = patch.object(interpreter, "ENABLED_FEATURES", SimpleNamespace(tensorrt_rtx=False))
        monkeypatch.setattr(interpreter.TRTInterpreter, method, standard(real))
    segment.build(timing_cache_path=str(tmp_path / "timings.bin"))
    assert (tmp_path / "timings.bin").read_bytes()
