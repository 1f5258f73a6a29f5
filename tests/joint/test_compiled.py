import copy
import inspect
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from gradgauge.engines import Built
from gradgauge.engines.eager import EagerEngine
from gradgauge.errors import UsageError
from gradgauge.joint import compile


def test_a_compiled_module_stands_in_for_the_original():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    compiled = compile(model, "eager")
    outer = nn.Sequential(compiled).double().eval()
    assert list(outer.state_dict()) == list(nn.Sequential(model).state_dict())
    assert not model[1].training and model[0].weight.dtype == torch.float64
    assert list(inspect.signature(compiled).parameters) == ["input"]
    x = torch.randn(3, 2).double()
    torch.testing.assert_close(compile(outer, "eager")(x), model(x))
    duplicate = copy.deepcopy(compiled)
    nn.init.zeros_(model[0].weight)
    assert not torch.allclose(duplicate(x), compiled(x))


class Solver(nn.Linear):
    def predict(self, x):
        return self(x) + self.forward(x)

    def drift(self, x):
        return x @ self.weight.T


class Ensemble(Solver):
    def predict(self, x):
        return super().predict(x) / 2


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_method_that_calls_the_module_uses_the_graph(is_hooked):
    model, x = Ensemble(3, 1), torch.randn(4, 3)
    if is_hooked:
        model.register_forward_hook(lambda module, args, y: y * 2)
    compiled = compile(model, "eager", fullgraph=True)
    torch.testing.assert_close(compiled.predict(x), model.predict(x))
    assert isinstance(compiled, Solver) and compiled.stats.forward_runs == 2


def test_a_wrapper_under_which_nothing_is_compiled_says_so():
    drift = compile(Solver(3, 1), "eager").drift
    with pytest.warns(RuntimeWarning, match="compiled nothing, since drift") as caught:
        for _ in range(20):
            drift(torch.ones(3))
    assert len(caught) == 1


def test_preparing_builds_a_call_without_making_it():
    model, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    compiled = compile(model, "eager")
    compiled.prepare(x)
    assert (compiled.stats.builds, model.num_batches_tracked) == (1, 0)
    compiled(x)
    assert (compiled.stats.traces, compiled.stats.builds, model.num_batches_tracked) == (1, 1, 1)


def test_a_method_can_be_decorated():
    class Scaler:
        factor = 2

        def apply(self, x, *, shift=0):
            return x * self.factor + shift

        apply = compile(apply, "eager")

    assert Scaler().apply(torch.ones(()), shift=1) == 3
    assert list(inspect.signature(Scaler().apply).parameters) == ["x", "shift"]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((3,), {}, "Give a function"),
        ((nn.Linear,), {}, "instance"),
        ((torch.sin, "inductr"), {}, "Did you mean 'inductor'"),
        ((torch.sin,), {"dynamic": "yes"}, "True, False or None"),
        ((torch.sin,), {"assume_constant": [3]}, "names that the warning has"),
        ((torch.sin,), {"fast": True}, "no setting 'fast'"),
    ],
)
def test_a_wrong_call_names_its_remedy(args, options, message):
    with pytest.raises(UsageError, match=message):
        compile(*args, **options)


def test_an_engine_that_is_slightly_wrong_is_refused():
    class Skewed(EagerEngine):
        def build(self, graph, inputs):
            run = super().build(graph, inputs).run
            return Built(lambda inputs: [y * 1.01 for y in run(inputs)])

    with pytest.raises(UsageError, match=r"test_compiled.py:\d+: .*differs from eager's"):
        compile(lambda x: x.sin(), Skewed(), fullgraph=True)(torch.randn(5))


@pytest.mark.parametrize("fault", [lambda y: y * 1.01, None], ids=["wrong", "unbuilt"])
def test_a_backward_that_the_engine_fails_on_runs_in_eager(fault):
    class NoCosine(EagerEngine):
        def build(self, graph, inputs):
            built = super().build(graph, inputs)
            if "cos" not in graph.code:
                return built
            assert fault
            return Built(lambda inputs: list(map(fault, built.run(inputs))))

    compiled, x = compile(torch.sin, NoCosine()), torch.randn(5, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="runs this backward in eager") as seen:
        for _ in range(3):
            assert torch.equal(torch.autograd.grad(compiled(x).sum(), x)[0], x.cos())
    assert len(seen) == compiled.stats.eager_runs == 1
    with pytest.raises(UsageError, match="Choose another engine"):
        compile(torch.sin, NoCosine(), fullgraph=True)(x).sum().backward()


def test_a_value_that_is_saved_wrongly_does_not_reach_the_backward(in_eager):
    class SavesWrongly(EagerEngine):
        def build(self, graph, inputs):
            built = super().build(graph, inputs)
            return Built(lambda inputs: [y * (1 + bool(n)) for n, y in enumerate(built.run(inputs))])

    compiled, x = compile(lambda x: x.exp().sum(), SavesWrongly()), torch.randn(5, requires_grad=True)
    y = in_eager(compiled, x, because="differs from eager's")
    assert torch.equal(torch.autograd.grad(y, x)[0], x.exp())


def test_a_wrong_index_that_the_sizes_decide_is_not_put_down_to_rounding():
    class Shifted(EagerEngine):
        def build(self, graph, inputs):
            return Built(lambda inputs: [inputs[0][[0, 0, 0, 1]]])

    halved = compile(lambda x: x[(torch.arange(4) * 0.5).long()], Shifted(), dynamic=False, fullgraph=True)
    with pytest.raises(UsageError, match="differs from eager's"):
        halved(torch.tensor([0.0, 1.0]))


def test_an_engine_that_only_rounds_differently_is_accepted():
    class Wide(EagerEngine):
        def build(self, graph, inputs):
            run = super().build(graph, inputs).run
            return Built(lambda inputs: [y.float() for y in run([x.double() for x in inputs])])

    big = torch.randn(100) * 1e6
    terms = torch.cat([big, torch.ones(3), -big])
    assert terms.sum() != 3
    assert compile(torch.sum, Wide(), dynamic=False)(terms) == 3


def test_a_long_build_says_that_it_goes_on(monkeypatch, capsys):
    class Slow(EagerEngine):
        def build(self, graph, inputs):
            time.sleep(0.2)
            return super().build(graph, inputs)

    monkeypatch.setattr("gradgauge.joint.autograd.progress._QUIET_SECONDS", 0.02)
    compile(torch.sin, Slow())(torch.ones(2))
    assert "still building a graph of 1 ops with eager, after 0.02 s" in capsys.readouterr().err


def test_the_training_example_follows_eager():
    example = Path(__file__).parents[2] / "examples" / "train_on_forces.py"
    shown = subprocess.check_output(
        [sys.executable, example, "--engine", "eager", "--steps", "20"], text=True
    )
    assert ", 1 trace" in shown
