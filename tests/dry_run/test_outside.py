"""Ops that run outside the graphs are in segments too."""

import inspect

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.errors import UsageError

pytest.importorskip("onnxruntime")


def energy(pos):
    pairs = ((pos[:, None] - pos[None]).detach().square().sum(-1) < 4).nonzero()
    return torch.exp(-(pos[pairs[:, 0]] - pos[pairs[:, 1]]).square().sum(1)).sum()


def split_of(fn, *args, **options):
    return gradgauge.partition(fn, args, engine="onnxruntime", **options)


def holding(split, name):
    (segment,) = [segment for segment in split.segments if any(name in op for op in segment.ops)]
    return segment


@pytest.mark.parametrize("route", ["joint", "hybrid"])
def test_a_neighbour_search_is_a_segment_with_its_cause_and_line(route):
    pos = torch.randn(9, 3, requires_grad=True)
    split = split_of(energy, pos, route=route)
    search = holding(split, "aten.nonzero")
    assert (search.target, search.needs_grad) == ("torch", False)
    assert "aten.nonzero.default: the size of its result depends on the data" in search.reason
    assert f"test_outside.py:{inspect.getsourcelines(energy)[1] + 1}" in search.lines
    assert split.coverage < 1
    assert not any("no segment" in note for note in split.notes)
    wanted = (torch.cdist(pos, pos) < 2).nonzero()
    assert any(torch.equal(made, wanted) for made in search(*search.example_inputs))
    torch.testing.assert_close(split(pos), energy(pos))
    with pytest.raises(UsageError, match="outside the traced graphs"):
        search.put_back(torch.nonzero)


def test_ops_at_a_graph_break_lie_between_the_graphs(hybrid_route):
    untraced = torch.compiler.disable(lambda x: x.cumsum(0))
    split = split_of(lambda x: untraced(x.sin().exp()).cos().neg(), torch.randn(4), route="hybrid")
    assert [(each.name, each.ops) for each in split.graphs["forward"]] == [
        ("forward_0_engine", ("aten.sin.default", "aten.exp.default")),
        ("forward_1_torch", ("aten.cumsum.default",)),
        ("forward_2_engine", ("aten.cos.default", "aten.neg.default")),
    ]


def test_writing_buffers_back_is_a_segment_after_the_graph():
    last = split_of(nn.BatchNorm1d(3), torch.randn(5, 3)).graphs["forward"][-1]
    assert last.target == "torch"
    assert any("copy_" in op for op in last.ops)


def test_a_cases_loss_is_no_part_of_the_model():
    case = gradgauge.Case(nn.Linear(3, 2), (torch.randn(4, 3),), loss=lambda y: y.digamma().sum())
    split = gradgauge.partition(case, engine="onnxruntime")
    assert [segment.name for segment in split.segments] == ["forward_0_engine", "backward_0_engine"]


def test_a_model_that_never_stops_tracing_says_what_is_missing():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = ""

        def forward(self, x):
            self.steps += "."
            return x * len(self.steps)

    split = split_of(Counting(), torch.randn(3))
    assert any("traced again on every call" in note for note in split.notes)
    assert [segment.target for segment in split.segments] == ["engine"]
