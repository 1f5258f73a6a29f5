import dataclasses
import enum
import functools
import json
import os
import subprocess
import sys
import zipfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from gradgauge.errors import UsageError
from gradgauge.joint import compile, load
from gradgauge.joint.saved import attachments, schema


def entries_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(file, name, content):
    entries = {**entries_of(file), name: content}
    with zipfile.ZipFile(file, "w") as archive:
        for entry in entries.items():
            archive.writestr(*entry)


def saved(fn, file, *args, **options):
    compiled = compile(fn, **{"engine": "eager", **options})
    compiled(*args)
    compiled.save(file)
    return file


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
    content = b"".join(entries_of(tmp_path / "model").values())
    assert not any(os.fsencode(word) in content for word in (tmp_path, sys.prefix, "gradgauge"))
    x = torch.randn(8, 3)
    result = model(x.clone())
    result.forces.square().sum().backward()
    torch.save((x, [result.energy, result.forces, model.weight.grad]), tmp_path / "verdicts")
    (tmp_path / "springs.py").unlink()
    subprocess.run([sys.executable, "-c", LOADER, tmp_path / "model", tmp_path / "verdicts"], check=True)


def test_a_model_saved_in_format_1_still_trains():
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


def test_a_file_of_plain_results_holds_no_pickle_and_no_spare_memory(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    model[1].running_mean = torch.randn(100_000)[:3]
    entries = entries_of(saved(model, tmp_path / "model", x := torch.randn(5, 3)))
    assert sorted(entries) == ["format", "model.json", "tensors.pt"]
    assert len(entries["tensors.pt"]) < 10_000
    torch.testing.assert_close(load(tmp_path / "model")(x), model(x))


def test_the_schema_has_every_field_that_a_loaded_model_needs():
    """A new field needs a place in the schema, with a value for the files that lack it."""
    made_anew = {
        "guarded graph": {"check"},
        "guards": {"ambient", "fixed_at", "has_handler", "checks"},
        "function": {"derive", "borrowed", "has_scalars"},
    }
    for kind, (made, names) in schema.RECORDS.items():
        if dataclasses.is_dataclass(made):
            fields = {field.name for field in dataclasses.fields(made)}
            assert fields - made_anew.get(kind, set()) == set(names.split())


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    pair: Pair


def test_another_python_gives_a_users_classes_their_fields(tmp_path, monkeypatch):
    file = saved(lambda x: Slotted(Pair(x.sin(), {1j: -torch.inf})), tmp_path / "model", x := torch.randn(4))
    assert os.fsencode(sys.base_prefix) not in b"".join(entries_of(file).values())
    monkeypatch.setattr(attachments, "_PYTHON", "4.0")
    result = load(file)(x)
    assert (type(result).__name__, result.pair.second) == ("Slotted", {1j: -torch.inf})
    assert type(result) is not Slotted and result.pair.first.equal(x.sin())


def test_a_returned_function_is_kept_but_not_run_by_another_python(tmp_path, monkeypatch):
    def fn(x):
        y = x.sin()
        return functools.partial(torch.add, y), lambda z: y * z

    add, multiply = load(file := saved(fn, tmp_path / "model", x := torch.randn(4)))(x)
    torch.testing.assert_close((add(1), multiply(2)), (x.sin() + 1, x.sin() * 2))
    monkeypatch.setattr(attachments, "_PYTHON", "4.0")
    with pytest.raises(UsageError, match="bytecode of Python 3"):
        load(file)


def test_an_engine_keeps_its_options_and_builds_again_under_another_torch(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    options = {"engine": "onnxruntime", "torch_executed_ops": ["aten.sin"], "optimization": "basic"}
    file = saved(lambda x: x.sin().exp(), tmp_path / "model", x := torch.randn(4), **options)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0.0"))
    loaded = load(file)
    torch.testing.assert_close(loaded(x), x.sin().exp())
    assert (loaded.stats.builds, loaded.stats.in_torch) == (1, {"aten.sin.default": 1})


def test_inductor_builds_a_graph_that_was_traced_with_other_decompositions_and_settings(tmp_path):
    file = saved(nn.SiLU(), tmp_path / "model", torch.randn(4))
    document = json.loads(entries_of(file)["model.json"])
    document |= {"engine": "inductor", "options": {"is": "dict", "keys": ["since_removed"], "values": [1]}}
    rewrite(file, "model.json", json.dumps(document).replace("aten.silu.", "aten.hardswish."))
    torch.testing.assert_close(load(file)(x := torch.randn(9)), nn.functional.hardswish(x))


@pytest.mark.parametrize(
    ("entry", "content", "message"),
    [
        ("format", "4 2.13", "Upgrade gradgauge"),
        ("model.json", "{", "damaged"),
        ("model.json", "{}", "damaged"),
    ],
)
def test_a_later_format_and_a_damaged_file_are_named(entry, content, message, tmp_path):
    rewrite(file := saved(torch.sin, tmp_path / "model", torch.randn(4)), entry, content)
    with pytest.raises(UsageError, match=message):
        load(file)
