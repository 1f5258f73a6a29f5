import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import gradgauge
from gradgauge.deploying import exporting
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


@pytest.fixture(autouse=True)
def _judged_in_this_process(request, monkeypatch):
    """A new process takes seconds, so only the tests of forces start one."""
    if "gives_forces" not in request.node.name:
        monkeypatch.setattr(exporting.judging, "check", partial(gradgauge.check, isolate=False))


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
    with zipfile.ZipFile(package) as archive:  # torch 2.11 finds the metadata by a source's name
        assert any(name.endswith(".cpp") for name in archive.namelist())
    torch.save(other_molecules(potential), examples := tmp_path / "examples.pt")
    done = subprocess.run(
        [sys.executable, "-c", LOADING_WITHOUT_GRADGAUGE, package, examples], capture_output=True
    )
    # torch 2.11 prints the cause, and then raises an error that does not repeat it.
    assert b"input_handles[0]: unmatched stride" in done.stderr, done.stderr.decode()
    assert b"RuntimeError: " in done.stderr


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
@pytest.mark.filterwarnings("ignore:.*is right only where")
def test_a_plan_is_built_and_says_that_it_was_not_judged(tmp_path):
    def smooth(x):
        return nn.functional.softplus(x) if len(x) % 3 else x

    with pytest.warns(RuntimeWarning, match="built but not judged"):
        called(smooth, torch.randn(5, 3)).export(file := tmp_path / "smooth.plan", {"cutoff": 3.0})
    assert b'"cutoff": "3.0"' in file.read_bytes()
    assert b"This engine needs" in file.read_bytes()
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


def test_the_last_call_is_written_though_it_needed_no_trace(tmp_path):
    def fn(x, scale, options):
        return (x.sin() if options["mode"] == "sin" else x.cos()) * scale

    compiled, x = gradgauge.compile(fn, "eager"), torch.randn(6)
    for scale, mode in ((1.0, "sin"), (2.0, "sin"), (2.0, "cos"), (3.0, "sin")):
        compiled(x, scale, options := {"mode": mode})
    options["mode"] = "cos"
    with pytest.raises(KeyError):
        compiled(x, 4.0, {})
    assert compiled.stats.traces == 3
    compiled.export(file := tmp_path / "fn.onnx")
    torch.testing.assert_close(run_onnx(file, x), (x.sin() * 3,))


def test_the_last_call_brings_its_shapes_and_switches(tmp_path):
    compiled = gradgauge.compile(lambda x: x.sum(0) + torch.ones(1) * torch.is_grad_enabled(), "eager")
    for shape, has_gradients in (((2, 3), False), ((2,), True), ((2, 3), False)):
        with torch.set_grad_enabled(has_gradients):
            last = compiled(x := torch.randn(shape))
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.warns(RuntimeWarning, match="only at the traced sizes"):
            compiled.export(file := tmp_path / "fn.onnx")
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(run_onnx(file, x), (last,))


def test_an_older_call_does_not_stand_in_for_one_that_cannot_be_written(tmp_path):
    compiled = called(lambda x, scale: x * scale, torch.randn(4), 1.0)
    torch.vmap(lambda x: compiled(x, 2.0))(torch.randn(2, 4))
    with pytest.raises(UsageError, match=r"last call was made under torch\.func"):
        compiled.export(tmp_path / "fn.onnx")


def centred(x):
    return x - x.mean(0) if x.shape[0] > 1 else x


def with_a_slice_doubled(pos):
    pos = pos.detach().requires_grad_()
    hidden = pos.sin()[: pos.shape[0]]
    hidden[1:] *= 2
    hidden[-1] = torch.cat([hidden[:, 3:], pos], 1).sum(0)
    return torch.autograd.grad(hidden.tanh().sum(), pos)[0]


@pytest.mark.filterwarnings("ignore:.*is right only where")
@pytest.mark.parametrize(
    ("fn", "taken", "rejected"),
    [
        (centred, [2, 3000], [0, 1]),
        (lambda x: x.squeeze().softmax(0), [2, 9], [1]),
        (lambda x: x.tanh(), [1, 2, 9], [0]),
        (lambda x: x[3:].flatten().logsumexp(0), [5, 9], [2, 3]),
        (lambda x: x.sin() if len(x) % 4 == 0 and len(x) / 3 < 20 else x.cos(), [4, 56], [6, 60]),
        (lambda x: x.cumprod(0) + sum(x), [8], [7, 9]),
        (with_a_slice_doubled, [1, 4, 9, 300], [0]),
    ],
)
def test_an_onnx_file_is_right_at_a_size_or_rejects_it(fn, taken, rejected, tmp_path):
    called(fn, torch.randn(8, 3)).export(file := tmp_path / "fn.onnx")
    for rows in taken:
        torch.testing.assert_close(run_onnx(file, x := torch.randn(rows, 3)), (fn(x),))
    for rows in rejected:
        with pytest.raises(Exception, match=r"This file needs|invalid dimensions"):
            run_onnx(file, torch.randn(rows, 3))


def paired(x, y):
    return (x * y).sum() * (2 if x.shape[0] % 2 else 3)


def test_a_package_rejects_sizes_and_strides_that_it_is_wrong_for(tmp_path):
    """It is built for every core, as by default, and then run with more threads."""
    compiled, threads = gradgauge.compile(paired, "eager", dynamic=True), torch.get_num_threads()
    compiled(*torch.randn(2, 60, 4000))
    try:
        torch.set_num_threads(os.cpu_count())
        with pytest.warns(RuntimeWarning, match=r"right only where .*x\.shape\[0\] % 2"):
            compiled.export(file := tmp_path / "paired.pt2")
        package = torch._inductor.aoti_load_package(str(file))
        torch.set_num_threads(os.cpu_count() + 3)
        for x, y in (torch.rand(2, 4, 5), torch.rand(2, 1000, 700)):
            torch.testing.assert_close(package(x, y), [paired(x, y)], rtol=1e-4, atol=0)
    finally:
        torch.set_num_threads(threads)
    assert "y.shape[1] == x.shape[1]" in package.get_metadata()["gradgauge.sizes"]
    for wrong in ((x[:5], y[:5]), (x, y[:8]), (x[:, :9], y[:, :9]), (x[0], y[0])):
        with pytest.raises(RuntimeError):
            package(*wrong)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, index: torch.zeros_like(x).index_add(0, index, x.sin()),
        lambda x, index: (
            x.index_put((index,), x.sin(), accumulate=True)
            + x.scatter_add(0, index[:, None].expand_as(x), x)
            + x.scatter_reduce(0, index[:, None].expand_as(x), x.cos(), "amax")
            + torch.func.grad(lambda x: nn.functional.embedding(index, x).sin().sum() + x[index].cos().sum())(
                x
            )
        ),
    ],
)
def test_sums_do_not_race_under_the_default_threads(fn, tmp_path):
    called(fn, torch.randn(40, 8), torch.randint(40, (40,))).export(file := tmp_path / "sums.onnx")
    scatters = [node for node in onnx.load(file).graph.node if node.op_type == "ScatterND"]
    assert [each.s for node in scatters for each in node.attribute if each.s != b"none"] == []
    args = torch.rand(20_000, 8), torch.randint(3, (20_000,))
    for _ in range(3):
        torch.testing.assert_close(run_onnx(file, *args), (fn(*args),), rtol=1e-4, atol=1e-2)


def test_a_file_keeps_its_permissions_and_its_link(tmp_path):
    (target := tmp_path / "kept").touch(0o600)
    (link := tmp_path / "model.onnx").symlink_to(target)
    compiled = called(lambda mul, weight_0: mul * weight_0 * torch.arange(3), *torch.randn(2, 4, 3))
    for write, read in ((compiled.export, onnx.load), (compiled.save, gradgauge.joint.load)):
        write(link)
        assert read(link) and link.is_symlink() and target.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("is_right", [lambda atoms: atoms == 12, lambda atoms: atoms < 500])
def test_a_file_that_is_wrong_at_other_sizes_is_not_written(potential, is_right, tmp_path, monkeypatch):
    def faulty(exported, engine, metadata):
        written = exporting.one_engine.write_onnx(exported, engine, metadata)

        def load(path, load=written.load):
            run = load(path)
            return lambda *args: [y * (1 if is_right(len(args[0])) else 1.01) for y in run(*args)]

        return exporting.Written(written.content, load, written.sizes)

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
