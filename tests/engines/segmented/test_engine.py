"""The shared machinery, run for real on ONNX Runtime."""

import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gradgauge.engines.onnxruntime import OnnxRuntimeEngine
from gradgauge.engines.segmented import BuildError
from gradgauge.engines.segmented.nodes import op_name
from gradgauge.errors import UsageError

pytest.importorskip("onnxruntime")
aten = torch.ops.aten


def traced(fn, *inputs):
    return make_fx(fn, tracing_mode="fake")(*inputs)


def built(fn, *inputs, engine=None):
    with torch.no_grad():
        return (engine or OnnxRuntimeEngine()).build(traced(fn, *inputs), inputs)


def assert_like_eager(fn, inputs, run):
    torch.manual_seed(1)
    expected = fn(*inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(list(run(list(inputs))), list(expected), equal_nan=True)


def with_a_gap(x):
    y = x.sin() * 2
    return (torch.digamma(y + 3).cos() + y,)


@pytest.mark.parametrize("partitioner", ["fast", "global"])
def test_an_op_that_the_engine_lacks_runs_in_pytorch_and_is_reported(partitioner):
    x = torch.rand(3, 4)
    made = built(with_a_gap, x, engine=OnnxRuntimeEngine(partitioner=partitioner))
    assert made.in_torch == ("aten.digamma.default",)
    assert_like_eager(with_a_gap, [x], made.run)


@pytest.mark.parametrize("name", ["cos", "aten.cos", "torch.ops.aten.cos.default", aten.cos.default])
def test_an_op_is_forced_to_pytorch_by_any_spelling(name):
    made = built(with_a_gap, torch.rand(3), engine=OnnxRuntimeEngine(torch_executed_ops=[name]))
    assert made.in_torch == ("aten.digamma.default", "aten.cos.default")


def test_runs_shorter_than_the_smallest_block_stay_in_pytorch():
    made = built(with_a_gap, torch.rand(3), engine=OnnxRuntimeEngine(min_block_size=3))
    assert made.in_torch == ("aten.digamma.default", "aten.cos.default", "aten.add.Tensor")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"torch_executed_ops": ["aten.reul"]}, "no op 'aten.reul'"),
        ({"min_block_size": 0}, "1 or more"),
        ({"partitioner": "quick"}, "fast, global"),
        ({"thread": 2}, "no setting 'thread'"),
    ],
)
def test_a_wrong_option_is_named(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        OnnxRuntimeEngine(**options)


def test_outputs_that_had_memory_of_their_own_keep_it():
    def fn(x):
        y = x * 2
        return y, y.clone(), x * 2, x.clone(), x, y, torch.zeros(3), x.new_zeros(0)

    x = torch.rand(3)
    made = built(fn, x)
    first = made.run([x])
    assert len({tensor.data_ptr() for tensor in (*first[:4], x)}) == 5
    first[6].add_(1)
    assert_like_eager(fn, [x], made.run)


def test_random_ops_draw_what_eager_draws_in_eagers_order():
    def fn(x):
        late = torch.bernoulli(x.sin().abs())
        early = torch.rand(4, 6)
        dropped, _ = aten.native_dropout(x.t() + 1, 0.5, True)
        return late + early, dropped, torch.randn_like(x.t().exp())

    x = torch.rand(4, 6)
    assert_like_eager(fn, [x], built(fn, x).run)


def test_strided_views_read_the_memory_that_eager_reads():
    def fn(x):
        y = x.t().exp()
        overlapping = y[1:].as_strided((2, 3), (1, 2))
        return overlapping * 2, torch.as_strided_scatter(y, x[0, :2], (2,), (3,), 1)

    x = torch.rand(3, 4)
    made = built(fn, x)
    assert not made.in_torch
    assert_like_eager(fn, [x], made.run)


def test_mixed_dtypes_are_promoted_as_in_eager():
    def fn(count, x):
        return count * 0.5, count / 2, count + x, count > 1.5, torch.cat([count, x]), (x > 0).sum()

    inputs = [torch.arange(4), torch.randn(4)]
    made = built(fn, *inputs)
    assert not made.in_torch
    assert_like_eager(fn, inputs, made.run)


def test_a_dumped_graph_runs_again_and_still_draws_anew():
    def fn(x):
        return (with_a_gap(x)[0] + torch.rand(3),)

    x = torch.rand(3)
    loaded = OnnxRuntimeEngine().load(pickle.loads(pickle.dumps(built(fn, x).dump())))
    assert_like_eager(fn, [x], loaded.run)
    assert not torch.equal(loaded.run([x])[0], loaded.run([x])[0])


class Overconfident(OnnxRuntimeEngine):
    """Claims every op, as a converter registry may, so that the real build fails."""

    def lacks(self, node):
        return None


def test_a_failed_build_names_the_op_behind_it():
    engine = Overconfident()
    with pytest.raises(BuildError, match=r"^aten\.digamma\.default does not build"):
        engine.plan(engine.lower(traced(with_a_gap, torch.rand(3))))


def test_an_op_that_fails_to_build_moves_to_pytorch():
    x = torch.rand(3)
    made = built(with_a_gap, x, engine=Overconfident())
    assert made.in_torch == ("aten.digamma.default",)
    assert_like_eager(with_a_gap, [x], made.run)


def test_a_plan_is_refused_for_a_graph_with_other_outputs():
    engine, x = OnnxRuntimeEngine(), torch.rand(3)
    plan = engine.plan(engine.lower(traced(lambda x: (x.sum(),), x)))
    with pytest.raises(BuildError, match=r"float32\[\] among its outputs where the graph has float32\[1\]"):
        plan.check_against(traced(lambda x: (x.sum(0, keepdim=True),), x))


def test_an_op_whose_decomposition_would_not_run_either_stays_whole():
    lowered = OnnxRuntimeEngine().lower(traced(lambda x: (torch.mvlgamma(x, 2),), torch.rand(3) + 2))
    assert [op_name(node) for node in lowered.graph.nodes if node.op == "call_function"] == [
        "aten.mvlgamma.default"
    ]
