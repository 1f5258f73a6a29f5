"""The manual's examples run, and its links lead somewhere."""

import argparse
import doctest
import re
import runpy
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbclient
import nbformat
import pytest
import torch
from torch import nn

import gradgauge
from commands import check_json
from gradgauge.matrix.overrides import for_hydra
from gradgauge.matrix.sweep import Sweep
from gradgauge.runner.catalog import Catalog
from gradgauge.scenarios.potential import molecule
from planting import judged, leaf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    return [block for tag, block in found if tag == language]


def example(page, containing, folder):
    path = folder / "example.py"
    path.write_text(next(block for block in blocks(page, "python") if containing in block))
    return str(path)


class Springs(nn.Module):
    def __init__(self):
        super().__init__()
        self.stiffness = nn.Parameter(torch.ones(3))

    def forward(self, positions, elements, edges):
        energy = (self.stiffness * positions.requires_grad_() ** 2).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=self.training)[0]


def what_the_examples_assume():
    batch = dict(zip(("positions", "elements", "edges"), molecule(5), strict=True))
    given = {"gradgauge": gradgauge, "torch": torch, "model": Springs(), "true_forces": torch.ones(5, 3)}
    return {**batch, **given, "batch": tuple(batch.values())}


def test_the_readme_shows_what_its_command_prints(tmp_path):
    Path(example("README.md", "def case", tmp_path)).rename(tmp_path / "model.py")
    command, *shown = blocks("README.md", "console")[0].splitlines()
    words = [sys.executable, "-m", *shlex.split(command.removeprefix("$ "))]
    ran = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    assert " ".join(" ".join(shown).split()) in " ".join(ran.stdout.split())


def test_the_readmes_three_lines_train_on_forces():
    (block,) = (each for each in blocks("README.md", "python") if "gradgauge.compile" in each)
    exec(block.replace("(model)", "(model, 'eager')"), scope := what_the_examples_assume())
    assert scope["model"].stiffness.grad.all()


def test_the_notebook_goes_from_a_fault_to_its_fix():
    notebook = nbformat.read(ROOT / "examples/first_check.ipynb", 4)
    shown = [
        each.get("data", {}) for cell in nbclient.execute(notebook).cells for each in cell.get("outputs", ())
    ]
    faulty, fixed = (each["text/html"] for each in shown if "text/html" in each)
    assert ">wrong</td>" in faulty and ">ok</td>" in fixed
    assert sum("image/png" in each for each in shown) == 2


@pytest.mark.parametrize("name", ["check", "assert_gradients", "compile"])
def test_a_docstrings_example_holds(name):
    scope = {"gradgauge": gradgauge, "torch": torch}
    example = doctest.DocTestParser().get_doctest(getattr(gradgauge, name).__doc__, scope, name, None, 0)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed


def test_the_case_file_is_checked(tmp_path, capsys):
    file = example("docs/checking.md", "def case", tmp_path)
    status, cells = check_json(capsys, file, "--backend", "aot_eager", "--probe", "first_order")
    assert (status, cells["aot_eager"]["verdict"]) == (0, "ok")


def test_the_python_example_passes(tmp_path, capsys):
    runpy.run_path(example("docs/checking.md", "assert_gradients", tmp_path))
    assert capsys.readouterr().out.startswith("ok ")


def test_the_example_backend_gives_evidence(tmp_path):
    backend = runpy.run_path(example("docs/extending.md", "class SymbolicTrace", tmp_path))["SymbolicTrace"]()
    cell = judged(torch.nn.Linear(3, 3), (leaf(2, 3),), backend)
    assert (cell.verdict, cell.evidence["forward"]) == ("ok", 10)


def test_the_site_builds_with_no_broken_link_or_anchor(tmp_path):
    runpy.run_path(str(ROOT / "tools/build_site.py"))["build_manual"](tmp_path)
    assert "assert_gradients" in (tmp_path / "docs/python.html").read_text(encoding="utf-8")


def test_the_readmes_table_is_that_of_the_committed_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    tool = runpy.run_path(str(ROOT / "tools/readme.py"))
    assert tool["TABLE"].findall((ROOT / "README.md").read_text(encoding="utf-8")) == [tool["table"]()]


def test_a_bare_import_reaches_the_modules_that_the_manual_names():
    program = "import gradgauge; gradgauge.errors.UsageError; gradgauge.joint.load"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_examples_of_compiling_train_and_deploy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drop_in, whole_step, saving = blocks("docs/compiling-derivatives.md", "python")
    exec(drop_in, scope := what_the_examples_assume())
    assert scope["model"].stiffness.grad.all()

    exec(whole_step, scope := what_the_examples_assume())
    before, after = (scope["step"](scope["batch"], scope["true_forces"]) for _ in range(2))
    assert after < before

    exec(saving, scope := what_the_examples_assume())
    torch.testing.assert_close(scope["forces"], -2 * scope["positions"])


def test_the_example_of_an_export_writes_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/exporting.md", "python"), what_the_examples_assume())
    assert b"cutoff" in (tmp_path / "potential.onnx").read_bytes()


def test_the_example_of_both_routes_runs_on_onnxruntime():
    block = blocks("docs/engines.md", "python")[0]
    classifier = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 2))
    scope = {**what_the_examples_assume(), "classifier": classifier, "images": torch.rand(4, 3)}
    exec(block.replace('"tensorrt"', '"onnxruntime"'), scope)
    assert (scope["potential"].stats.forward_runs, scope["tuned"].engine_runs) == (1, 1)


def test_the_example_of_a_dry_run_puts_a_segment_back():
    (block,) = blocks("docs/dry-run.md", "python")
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.rand(4, 3)
    exec(block, scope := {"gradgauge": gradgauge, "model": model, "x": x})
    assert scope["segment"].built
    torch.testing.assert_close(scope["split"](x), model(x))


def commands():
    for page in PAGES:
        yield from (shlex.split(block.splitlines()[0])[2:] for block in blocks(page, "console"))
        for block in (*blocks(page, "sh"), *blocks(page, "")):
            lines = block.replace("\\\n", " ").splitlines()
            yield from (
                shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gradgauge ")
            )


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_each_command_is_understood(words):
    parser = argparse.ArgumentParser()
    import_module(f"gradgauge.cli.{words[0]}").add_arguments(parser)
    arguments = parser.parse_intermixed_args(words[1:])
    if words[0] == "run":
        assert for_hydra(arguments.overrides, Catalog(), is_sweep=arguments.multirun)


def test_the_example_experiment_sweeps(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "seeds.yaml").write_text(*blocks("docs/sweeps.md", "yaml"))
    assert len(Sweep.of(["experiment=seeds"], Catalog((tmp_path,))).jobs) == 10
