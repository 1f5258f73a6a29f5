import copy

import pytest
import torch
from torch import nn

from gradgauge.engines import Built
from gradgauge.engines.eager import EagerEngine
from gradgauge.errors import UsageError
from gradgauge.hybrid import Hybrid

pytest.importorskip("onnxruntime")


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout())
        self.trunk.eval().requires_grad_(False)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.trunk(x)).tanh()


def gradients(fn, model, x):
    torch.manual_seed(1)
    output = fn(x)
    return output, torch.autograd.grad(output.sum(), [p for p in model.parameters() if p.requires_grad])


def assert_like_eager(hybrid, model, x, eager=None):
    torch.testing.assert_close(gradients(hybrid, model, x), gradients(eager or model, model, x))


def test_a_frozen_trunk_runs_in_the_engine_and_a_trained_head_rebuilds_nothing():
    model, x = Tuned(), torch.randn(5, 4)
    hybrid = Hybrid(model)
    for _ in range(3):
        assert_like_eager(hybrid, model, x)
        model.head.weight.data.add_(0.1)
    assert hybrid.engine_runs == 3
    assert hybrid.facts() == {"stretches": 1, "builds": 1, "in_torch": {}, "left_to_torch": []}


def test_a_thawed_weight_gets_its_gradient():
    model, x = Tuned(), torch.randn(5, 4)
    hybrid = Hybrid(model)
    hybrid(x)
    model.trunk[1].weight.requires_grad_(True)
    assert_like_eager(hybrid, model, x)
    assert hybrid.engine_runs == 2


def test_a_weight_that_keeps_changing_is_noticed_and_costs_one_rebuild():
    model, x = Tuned(), torch.randn(5, 4)
    hybrid = Hybrid(model)
    for _ in range(3):
        assert_like_eager(hybrid, model, x)
        model.trunk[0].weight.data.mul_(-2)
    assert (hybrid.engine_runs, hybrid.facts()["builds"]) == (3, 2)


def test_a_frozen_trunk_in_training_mode_updates_its_statistics_and_draws_as_eager_does():
    model, x = Tuned().train(), torch.randn(5, 4)
    reference, hybrid = copy.deepcopy(model), Hybrid(model)
    for _ in range(2):
        torch.testing.assert_close(gradients(hybrid, model, x), gradients(reference, reference, x))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert hybrid.engine_runs == 2


def test_a_second_derivative_passes_through_the_head():
    model, x = Tuned(), torch.randn(5, 4)

    def curvature(fn):
        (slope,) = torch.autograd.grad(fn(x).sum(), model.head.weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.head.weight)

    torch.testing.assert_close(curvature(Hybrid(model)), curvature(model))


def test_a_target_made_without_gradients_after_the_trained_part_runs_in_the_engine():
    layer = nn.Linear(4, 4)

    def fn(x):
        y = layer(x)
        with torch.no_grad():
            target = layer(y).sin() * 2
        return y - target

    hybrid = Hybrid(fn)
    assert_like_eager(hybrid, layer, torch.randn(3, 4), fn)
    assert hybrid.engine_runs == 1


def test_a_later_write_reaches_every_view_of_a_frozen_value():
    layer = nn.Linear(4, 4)

    def fn(x):
        base = x.sin() * 2
        row = base[0]
        trained = layer(x)
        row.add_(1)
        return trained * base

    hybrid = Hybrid(fn)
    assert_like_eager(hybrid, layer, torch.randn(3, 4), fn)
    assert hybrid.engine_runs


def test_nothing_counts_as_compiled_where_a_gradient_passes_through_everything():
    hybrid = Hybrid(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    hybrid(torch.randn(3, 4))
    assert hybrid.engine_runs == 0


class SlightlyOff(EagerEngine):
    def build(self, graph, inputs):
        run = super().build(graph, inputs).run
        return Built(lambda inputs: [made * 1.01 for made in run(inputs)])


def test_an_engine_whose_first_results_differ_from_pytorchs_is_refused_on_every_call():
    hybrid = Hybrid(Tuned(), SlightlyOff())
    for _ in range(2):
        with pytest.raises(UsageError, match="differs from eager's"):
            hybrid(torch.randn(5, 4))
    assert hybrid.engine_runs == 0


def test_an_engine_that_was_allowed_tf32_may_round_that_far():
    class Rounding(EagerEngine):
        def uses_tf32(self):
            return True

        def build(self, graph, inputs):
            run = super().build(graph, inputs).run
            return Built(lambda inputs: [made * (1 + 2**-9) for made in run(inputs)])

    hybrid = Hybrid(Tuned(), Rounding())
    hybrid(torch.randn(5, 4))
    assert hybrid.engine_runs == 1


def test_a_sum_that_cancels_is_not_held_against_the_engine():
    head = nn.Linear(1, 1)
    hybrid = Hybrid(lambda x: head((x - x.mean(1, keepdim=True)).sum(1, keepdim=True)))
    hybrid(torch.randn(3, 1000) + 100)
    assert hybrid.engine_runs == 1
