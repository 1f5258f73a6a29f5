import copy
import enum
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from gradgauge.engines import Built
from gradgauge.engines.eager import EagerEngine
from gradgauge.errors import UsageError
from gradgauge.joint import compile, load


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
        compile(lambda x: x.sin(), Skewed())(torch.randn(5))


def test_an_engine_that_only_rounds_differently_is_accepted():
    class Wide(EagerEngine):
        def build(self, graph, inputs):
            run = super().build(graph, inputs).run
            return Built(lambda inputs: [y.float() for y in run([x.double() for x in inputs])])

    big = torch.randn(100) * 1e6
    terms = torch.cat([big, torch.ones(3), -big])
    assert terms.sum() != 3
    assert compile(torch.sum, Wide(), dynamic=False)(terms) == 3


SOURCE = """
import dataclasses, torch
@dataclasses.dataclass
class Result:
    energy: torch.Tensor
    forces: torch.Tensor
class Springs(torch.nn.Linear):
    def forward(self, x):
        energy = super().forward(x.requires_grad_()).square().sum()
        return Result(energy, -torch.autograd.grad(energy, x, create_graph=True)[0])
"""
LOADER = """
import sys, torch
from gradgauge.joint import load
model = load(sys.argv[1])
x, expected = torch.load(sys.argv[2])
result = model(x)
result.forces.square().sum().backward()
torch.testing.assert_close([result.energy, result.forces, model.weight.grad], expected)
"""


def test_a_saved_model_runs_and_trains_without_its_source(tmp_path, monkeypatch):
    (tmp_path / "springs.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    model = __import__("springs").Springs(3, 2)
    compiled = compile(model, "eager")
    compiled(torch.randn(5, 3))
    compiled.save(tmp_path / "model")
    assert not any(
        os.fsencode(folder) in (tmp_path / "model").read_bytes() for folder in (tmp_path, sys.prefix)
    )
    x = torch.randn(8, 3)
    result = model(x.clone())
    result.forces.square().sum().backward()
    torch.save((x, [result.energy, result.forces, model.weight.grad]), tmp_path / "verdicts")
    (tmp_path / "springs.py").unlink()
    subprocess.run([sys.executable, "-c", LOADER, tmp_path / "model", tmp_path / "verdicts"], check=True)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it was saved under torch 2.13")
def test_a_model_saved_in_format_1_still_trains():
    """The file pickles classes of gradgauge's, so moving or reshaping one needs a migration."""
    loaded, x = load(Path(__file__).with_name("format_1.joint")), torch.randn(8, 3)
    stretch = nn.functional.linear(x, loaded.weight, loaded.bias)
    seen, expected = (
        (energy, forces, torch.autograd.grad(forces.square().sum(), loaded.weight))
        for energy, forces in (loaded(x.clone()), (stretch.square().sum(), -2 * stretch @ loaded.weight))
    )
    torch.testing.assert_close(seen, expected)


def test_a_saved_model_sums_its_backwards_and_refuses_other_calls(tmp_path):
    compiled, x = compile(lambda x: (x.sin(), x.exp(), x.sqrt()), "eager"), torch.randn(4, requires_grad=True)
    with pytest.raises(UsageError, match="nothing to save"):
        compiled.save(tmp_path / "model")
    compiled(x)
    compiled.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    sum(loaded(x)[:2]).sum().backward()
    torch.testing.assert_close(x.grad, x.cos() + x.exp())
    with pytest.raises(UsageError, match="the dtype of x differs"):
        loaded(x.double())
    with pytest.raises(UsageError, match="not traced before"):
        torch.autograd.grad(loaded(x)[0].sum(), x, create_graph=True)


class Power(enum.Enum):
    SQUARE = 2
    CUBE = 3


def test_a_saved_model_takes_arguments_of_the_classes_that_its_code_names(tmp_path):
    def fn(batch, power):
        return TensorDict(batch)["x"] ** (2 if power is Power.SQUARE else 3)

    compiled, batch = compile(fn, "eager"), TensorDict(x=torch.full((2,), 2.0), batch_size=[2])
    for power in Power:
        compiled(batch, power)
    compiled.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert [loaded(batch, power).tolist() for power in Power] == [[4, 4], [8, 8]]


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), (b"text", "no saved model")])
def test_loading_something_else_says_so(tmp_path, content, message):
    if content:
        (tmp_path / "model").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "model")


def test_the_training_example_follows_eager():
    example = Path(__file__).parents[2] / "examples" / "train_on_forces.py"
    shown = subprocess.check_output(
        [sys.executable, example, "--engine", "eager", "--steps", "20"], text=True
    )
    assert ", 1 trace" in shown
