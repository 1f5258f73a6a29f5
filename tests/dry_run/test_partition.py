import json

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.case import Case
from gradgauge.errors import UsageError

pytest.importorskip("onnxruntime")
ROUTES = ["joint", "hybrid", "stock"]


class Gapped(nn.Module):
    """ONNX Runtime has no digamma, so a frozen start is cut in two."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 2)

    def forward(self, x, *, scale):
        hidden = self.first(x).exp()
        hidden = torch.digamma(hidden + 1)
        return {"y": self.head(hidden.sin() * scale)}


def line_of(text):
    with open(__file__) as source:
        return f"test_partition.py:{next(n for n, line in enumerate(source, 1) if text in line)}"


def split_of(fn, *args, **options):
    return gradgauge.partition(fn, args, engine="onnxruntime", **options)


def gapped(**options):
    model, x = Gapped(), torch.randn(3, 4)
    return model, x, split_of(model, x, kwargs={"scale": 2}, **options)


@pytest.mark.parametrize("route", ROUTES)
def test_the_split_model_gives_eagers_outputs_and_gradients_on_new_values(route):
    model, _, split = gapped(route=route)
    x = torch.randn(3, 4)
    results = [fn(x, scale=2)["y"] for fn in (split, model)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.head.weight) for y in results))


@pytest.mark.parametrize("route", ROUTES)
def test_each_segment_is_a_method_that_runs_alone_and_knows_its_lines(route):
    split = gapped(route=route)[2]
    for segment in split.segments:
        assert getattr(split, segment.name)(*segment.example_inputs)
    [gap] = [segment for segment in split.segments if "aten.digamma.default" in segment.ops]
    assert (gap.block, gap.reason) == ("_run_on_gpu_1", "aten.digamma.default: no converter")
    assert gap.lines == (line_of("torch.digamma(hidden"),)
    assert not gap.needs_grad
    assert split.graphs["forward"][-1].needs_grad


def test_segments_built_with_their_own_settings_are_put_back_and_run():
    model, x, split = gapped()
    first, _, last = split.graphs["forward"]
    plans = [first.build(optimization="none"), last.build(threads=2)]
    assert [plan.settings.get("optimization") for plan in plans] == ["none", None]
    first.put_back(plans[0])
    last.put_back(plans[1])
    with torch.profiler.profile() as profile:
        got = split(x, scale=2)
    torch.testing.assert_close(got, model(x, scale=2))
    assert {"aten::digamma", "aten::exp", "aten::sin"} & {event.name for event in profile.events()} == {
        "aten::digamma"
    }
    with pytest.raises(UsageError, match="not for forward_0_engine"):
        first.put_back(plans[1])


def test_a_segment_that_stays_in_pytorch_cannot_be_built():
    with pytest.raises(UsageError, match="stays in PyTorch"):
        gapped(route="stock")[2].forward_1_torch.build()


def test_the_converter_that_removes_most_segments_comes_first():
    def fn(x):
        return torch.special.i0(torch.digamma(torch.digamma(x.exp()).abs()).sin().cos())

    missing = split_of(fn, torch.rand(3), route="stock").missing_converters
    assert [(one.op, one.nodes, one.segments_saved) for one in missing] == [
        ("aten.digamma.default", 2, 4),
        ("aten.special_i0.default", 1, 1),
    ]


def test_gradients_are_told_apart_as_lost_partly_lost_or_kept():
    def fn(lost, partly, kept, unused):
        return torch.atan2(torch.atan2((lost * partly).sin(), partly), kept)

    inputs = [torch.rand(3, requires_grad=True) for _ in range(4)]
    found = split_of(fn, *inputs, torch_executed_ops=["atan2"]).lost_gradients
    assert [(one.name, one.kind, one.whole) for one in found] == [
        ("lost", "input", True),
        ("partly", "input", False),
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_a_dry_run_leaves_buffers_gradients_and_the_random_state_alone(route):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(6, 4)
    state, draws = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    split_of(model, x, route=route)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), draws)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("route", ROUTES)
def test_an_input_that_is_no_leaf_may_be_written_to_and_is_left_alone(route):
    if route == "stock" and torch.__version__ < "2.9":
        pytest.skip("torch.export in 2.8 cannot write to an input that requires grad")
    x = torch.ones(3, requires_grad=True) * 2
    split = split_of(lambda x: x.mul_(3).sin(), x, route=route)
    assert [one.name for one in split.lost_gradients] == ["x"]
    assert x.tolist() == [2, 2, 2]


def test_a_case_chooses_the_gradients(hybrid_route):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    split = gradgauge.partition(
        Case(model, (torch.randn(2, 4),), wrt=["2"]), engine="onnxruntime", route="hybrid"
    )
    assert [segment.target for segment in split.graphs["forward"]] == ["engine", "torch"]
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("route", ["joint", "stock"])
def test_a_model_that_cannot_be_traced_gets_the_cause_and_its_line(route):
    def fn(x):
        return torch.from_numpy(x.numpy() * 2).sin()

    with pytest.raises(UsageError, match=line_of("torch.from_numpy(x")):
        split_of(fn, torch.rand(3), route=route)


def test_a_model_that_fails_in_eager_gets_the_cause_and_its_line():
    def fn(x):
        return x.mm(x)

    with pytest.raises(UsageError, match=f"raised RuntimeError.* at {line_of('x.mm(x)')}"):
        split_of(fn, torch.rand(2, 3))


def test_the_stock_module_refuses_other_sizes():
    with pytest.raises(UsageError, match="Partition again"):
        gapped(route="stock")[2](torch.randn(5, 4), scale=2)


def test_the_document_is_strict_json_with_both_graphs():
    document = json.loads(json.dumps(gapped(build=True)[2].document(), allow_nan=False))
    forward, backward = document["graphs"]
    assert (forward["name"], backward["name"]) == ("forward", "backward")
    assert [(one["target"], one["built"]) for one in forward["segments"]] == [
        ("engine", True),
        ("torch", None),
        ("engine", True),
    ]
    assert forward["segments"][1]["inputs"] == [{"shape": [3, 4], "dtype": "float32"}]
    assert backward["segments"][0]["needs_grad"]


class Potential(nn.Linear):
    """As NequIP does, it makes the positions require grad for a moment, and returns what lay on the way."""

    def forward(self, positions):
        lengths = positions.requires_grad_().square()
        energy = super().forward(lengths).tanh().sum()
        forces = -torch.autograd.grad(energy, positions, create_graph=self.training)[0]
        positions.requires_grad_(False)
        return energy, forces, lengths


def test_a_potential_in_eval_gets_its_forward_split_and_a_note():
    model, positions = Potential(3, 1), torch.randn(8, 3)
    document = split_of(model.eval(), positions).document()
    assert [bool(graph["segments"]) for graph in document["graphs"]] == [True, False]
    assert document["graphs"][0]["coverage"] > 0.5
    assert any("frees the graph" in note and "no backward" in note for note in document["notes"])
    assert split_of(model.train(), positions).graphs["backward"]
