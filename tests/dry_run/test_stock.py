"""The stock route against Torch-TensorRT's own dry run."""

from collections import Counter
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.engines.segmented.nodes import is_op, op_name
from gradgauge.engines.tensorrt import TensorRTEngine, stand_ins

pytestmark = pytest.mark.skipif(not find_spec("torch_tensorrt"), reason="needs torch-tensorrt-rtx")


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        left = torch.digamma(self.left(x).exp() + 1).sin().cos() * 2
        return (left + self.right(x).tanh().sigmoid()).relu()


def conv_net():
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 3),
        nn.ReLU(),
    ]
    return (
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2)).eval(),
        torch.randn(1, 3, 10, 10),
        "max_pool2d",
    )


def transformer_block():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), torch.randn(2, 5, 8), "relu"


def branches():
    return Branches(), torch.randn(3, 4), "tanh"


def their_split(model, x, **settings):
    """The ops of each engine by block, and those left in PyTorch."""
    with TensorRTEngine().library(), stand_ins.torch_tensorrt() as library:
        module = library.dynamo.compile(torch.export.export(model, (x,)), [x], dryrun=True, **settings)
    ops = {
        name: Counter(
            op_name(node) for node in part.graph.nodes if node.op == "call_function" and is_op(node)
        )
        for name, part in module.named_modules()
        if isinstance(part, torch.fx.GraphModule)
    }
    engines = {name: ops.pop(name) for name in list(ops) if "_run_on_acc" in name}
    return engines, sum(ops.values(), Counter())


@pytest.mark.parametrize(("fast", "smallest"), [(True, 5), (True, 1), (False, 2)])
@pytest.mark.parametrize("make", [conv_net, transformer_block, branches])
def test_the_stock_split_equals_torch_tensorrts_own(make, fast, smallest):
    model, x, forced = make()
    settings = {
        "use_fast_partitioner": fast,
        "min_block_size": smallest,
        "torch_executed_ops": {f"torch.ops.aten.{forced}.default"},
    }
    engines, rest = their_split(model, x, **settings)
    segments = gradgauge.partition(model, (x,), route="stock", **settings).segments
    assert {one.block: Counter(one.ops) for one in segments if one.target == "engine"} == engines
    ours = Counter(op for one in segments if one.target == "torch" for op in one.ops)
    # Its outer graph also unpacks the results of its submodules.
    assert {**ours, "operator.getitem": 0} == {**rest, "operator.getitem": 0}
    assert ours[f"aten.{forced}.default"]


def test_segments_chain_alone_to_eagers_result_and_build_with_their_own_settings():
    model, x, forced = conv_net()
    split = gradgauge.partition(model, (x,), route="stock", min_block_size=1, torch_executed_ops=[forced])
    values = (x,)
    for segment in split.segments:
        torch.testing.assert_close(segment.example_inputs, values)
        values = segment(*segment.example_inputs)
    torch.testing.assert_close(values, (model(x),))
    first, _, last = split.segments
    plans = first.build(disable_tf32=True, optimization_level=0), last.build(optimization_level=2)
    assert [(plan.settings["disable_tf32"], plan.settings["optimization_level"]) for plan in plans] == [
        (True, 0),
        (False, 2),
    ]
    assert first.built and last.built


def test_a_weight_that_is_folded_into_a_constant_loses_its_gradient():
    class Folded(nn.Module):
        def __init__(self):
            super().__init__()
            self.folded, self.kept = nn.Parameter(torch.rand(3)), nn.Parameter(torch.rand(3))

        def forward(self, x):
            return x * self.folded.exp() + self.kept

    split = gradgauge.partition(Folded(), (torch.rand(3),), route="stock")
    assert [segment.target for segment in split.segments] == ["torch"]
    assert [(one.name, one.whole) for one in split.lost_gradients] == [("folded", True)]


def test_building_names_the_op_that_counts_as_supported_and_fails():
    def fn(x, index):
        return x.exp().scatter(0, index, 2.0).sin()

    split = gradgauge.partition(
        fn, (torch.rand(3), torch.tensor([1])), route="stock", min_block_size=1, build=True
    )
    [segment] = split.segments
    assert segment.built is False
    assert segment.failure.startswith("aten.scatter.value does not build")
