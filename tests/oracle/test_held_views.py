"""A model may keep a view of its own buffer or weight."""

import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.case import Case
from gradgauge.case.model_copy import ModelCopy
from gradgauge.case.prepared import prepare
from gradgauge.oracle.reference import Reference
from gradgauge.steps.call import Call

VIEWS = {
    "a buffer's transpose": lambda m: m.table.T,
    "a buffer's row": lambda m: m.table[1],
    "a weight's transpose": lambda m: m.weight.T,
    "a detached row of a weight": lambda m: m.weight.detach()[1],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


class Viewing(nn.Module):
    def __init__(self, view):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 3))
        self.register_buffer("table", torch.randn(3, 3))
        self.view = view(self)

    def forward(self, x):
        self.table.mul_(0.9)
        return (x @ self.weight).tanh() @ self.view.clone()


@each_view
def test_a_copy_of_a_copy_trains_as_the_model_does(view):
    model, x = Viewing(view), torch.randn(2, 3)
    copy = ModelCopy(model, None, {}).copy().copy().fn
    for each in (copy, model):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            each(x).sum().backward()
            optimiser.step()
    assert torch.equal(copy.weight, model.weight) and torch.equal(copy.view, model.view)


@each_view
def test_eager_agrees_with_itself_when_weights_move_freeze_or_are_replaced(view):
    probes = ["first_order", "switch", "state", "training"]
    results = gradgauge.check(
        Viewing(view), torch.randn(2, 3), backends="eager", probes=probes, isolate=False
    )
    assert [cell.verdict for cell in results.cells] == ["ok"] * len(probes)


def test_a_view_follows_the_buffer_that_the_reference_takes_from_the_backend():
    reference = Reference(prepare(Case(Viewing(VIEWS["a buffer's row"]), (torch.randn(2, 3),))))
    answer = reference.ask(Call("first"))
    judged = answer.replay(answer.variation)
    (table,) = (value for item, value in judged.values.items() if item.leaf == "table")
    table.add_(1)
    reference.advance(answer, judged)
    assert torch.equal(reference.interpreter().state()["view"], table[1])
