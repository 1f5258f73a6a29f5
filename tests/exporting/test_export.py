import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge import exporting
from gradgauge.errors import UsageError
from gradgauge.scenarios.potential import Potential, molecule

LOADING_WITHOUT_GRADGAUGE = """
import sys, torch
sys.modules["gradgauge"] = None
package = torch._inductor.aoti_load_package(sys.argv[1])
assert package.get_metadata()["cutoff"] == "3.0"
for (positions, *others), expected in torch.load(sys.argv[2]):
    torch.testing.assert_close(package(positions, *others), expected, rtol=1e-4, atol=1e-5)
package(positions.T.contiguous().T, *others)
"""


def called(fn, *args, **kwargs):
    compiled = gradgauge.compile(fn, "eager")
    compiled(*args, **kwargs)
    return compiled


@pytest.fixture
def potential():
    torch.manual_seed(0)
    return called(Potential(8, 1).eval(), *molecule(12))


def other_molecules(potential):
    return [
        (args, tuple(y.detach() for y in potential.__wrapped__(*args))) for args in map(molecule, (5, 200))
    ]


def paths_in(file):
    folders = {sys.prefix, tempfile.gettempdir(), str(Path(__file__).parents[2]), "/usr/include"}
    return [folder for folder in folders if f"{folder}/".encode() in file.read_bytes()]


def run_onnx(file, *tensors):
    session = onnxruntime.InferenceSession(file)
    feed = {end.name: x.numpy() for end, x in zip(session.get_inputs(), tensors, strict=True)}
    return tuple(map(torch.as_tensor, session.run(None, feed)))


def test_a_package_gives_forces_without_gradgauge_and_refuses_other_strides(potential, tmp_path):
    potential.export(package := tmp_path / "potential.pt2", {"cutoff": 3.0})
    assert paths_in(package) == []
    torch.save(other_molecules(potential), examples := tmp_path / "examples.pt")
    done = subprocess.run(
        [sys.executable, "-c", LOADING_WITHOUT_GRADGAUGE, package, examples], capture_output=True
    )
    assert b"RuntimeError: input_handles[0]: unmatched stride" in done.stderr, done.stderr.decode()


def test_an_onnx_file_gives_forces_at_other_sizes(potential, tmp_path):
    potential.export(file := tmp_path / "potential.ONNX", {"cutoff": 3.0, "elements": ["H", "O"], "by": "å"})
    assert paths_in(file) == []
    stored = {entry.key: entry.value for entry in onnx.load_from_string(file.read_bytes()).metadata_props}
    assert (stored["cutoff"], json.loads(stored["elements"]), stored["by"]) == ("3.0", ["H", "O"], "å")
    for args, expected in other_molecules(potential):
        torch.testing.assert_close(run_onnx(file, *args), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(
    not find_spec("torch_tensorrt") or torch.cuda.is_available(), reason="for the builder alone"
)
def test_a_plan_is_built_and_says_that_it_was_not_judged(tmp_path):
    with pytest.warns(RuntimeWarning, match="built but not judged"):
        called(nn.Softplus(), torch.randn(5, 3)).export(file := tmp_path / "smooth.plan", {"cutoff": 3.0})
    assert b'"cutoff": "3.0"' in file.read_bytes()
    assert paths_in(file) == []


def test_tensors_come_and_go_in_flattened_order_even_if_unread_or_repeated(tmp_path):
    weight = nn.Parameter(torch.randn(3))

    def fn(data, scale, *, shift):
        return {"plain": data["x"], "count": 2, "sum": [data["x"] * weight.exp() * scale + shift]}

    x = torch.randn(3, 6).T
    called(fn, {"unread": torch.ones(7), "x": x}, 2.0, shift=x).export(file := tmp_path / "fn.onnx")
    assert [end.name for end in onnx.load(file).graph.input] == ["data_unread", "data_x", "shift"]
    x, shift = torch.randn(2, 9, 3)
    torch.testing.assert_close(run_onnx(file, torch.ones(4), x, shift), (x, x * weight.exp() * 2 + shift))


def test_a_branch_on_a_size_is_named(tmp_path):
    compiled = called(lambda x: x.sin() if x.shape[0] < 50 else x.cos(), torch.randn(8))
    with pytest.warns(RuntimeWarning, match=r"right only where .*x\.shape\[0\] <"):
        compiled.export(tmp_path / "branch.onnx")


def test_a_file_that_is_wrong_at_other_sizes_is_not_written(potential, tmp_path, monkeypatch):
    def faulty(exported, engine, metadata):
        written = exporting.one_engine.write_onnx(exported, engine, metadata)

        def load(path, load=written.load):
            run = load(path)
            return lambda *args: [y * (1 if len(args[0]) == 12 else 1.01) for y in run(*args)]

        return exporting.Written(written.content, load)

    monkeypatch.setitem(exporting._FORMATS, ".onnx", ("onnxruntime", faulty))
    (file := tmp_path / "potential.onnx").write_text("earlier")
    with pytest.raises(UsageError, match="verdict is wrong"):
        potential.export(file)
    assert file.read_text() == "earlier"


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (nn.Dropout(), "draws random numbers"),
        (nn.BatchNorm1d(3), "changes .* in place"),
        (lambda x: x[x > 0], r"depends on the data at test_export.py:\d+"),
        (lambda x: x.sin() if x.sum() > 0 else x, r"reads a tensor's value at test_export.py:\d+"),
        (lambda x: x.dim(), "returns no tensor"),
    ],
)
def test_what_needs_python_is_refused(fn, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        called(fn, torch.rand(5, 3)).export(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("model.pt", None, ".pt2, .onnx, .plan"),
        ("no/model.onnx", None, "folder that exists"),
        ("m.onnx", {1: len}, "metadata"),
    ],
)
def test_a_wrong_call_names_its_remedy(name, metadata, message, tmp_path):
    with pytest.raises(UsageError, match=re.escape(message)):
        called(torch.sin, torch.ones(4)).export(tmp_path / name, metadata)
    with pytest.raises(UsageError, match="Call the compiled function once"):
        gradgauge.compile(torch.sin, "eager").export(tmp_path / "model.onnx")


def test_a_stress_that_divides_by_the_cells_volume_exports_to_onnx(tmp_path):
    def stress(cell):
        cell = cell.detach().requires_grad_()
        return torch.autograd.grad(cell.det().sin(), cell)[0] / torch.linalg.det(cell).abs().detach()

    called(stress, torch.randn(3, 3)).export(tmp_path / "stress.onnx")
    cell = torch.eye(3) + 0.1 * torch.randn(3, 3)
    torch.testing.assert_close(run_onnx(tmp_path / "stress.onnx", cell), (stress(cell),))
