"""The commands under the running torch, and under the same torch with a later version number."""

import json
import shlex
from dataclasses import replace

import pytest

import tiny_index
from commands import write_case
from gradgauge import load_results
from gradgauge.cli import main
from gradgauge.results import Verdict, save_results
from tiny_configs import write_configs
from tiny_index import LATER, RUNNING

BOTH = f"{RUNNING},{LATER}"
CASE = "def case():\n    return torch.sin, (torch.randn(3, requires_grad=True),)\n"
BREAKING = f"""
import torch

def breaking(fn):
    return (lambda x: fn(2 * x - x.detach())) if torch.__version__ == {LATER!r} else fn

def mended(fn):
    return fn if torch.__version__ == {LATER!r} else lambda x: fn(2 * x - x.detach())

def case():
    if torch.__version__ == {LATER!r}:
        from torch import removed
    return torch.sin, (torch.randn(3, requires_grad=True),)
"""
QUICK = ["--probe", "first_order", "--no-timing"]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    for made in tiny_index.in_use(tmp_path_factory.mktemp("index")):
        made.add_working_torch()
        yield made


@pytest.fixture
def project(index, tmp_path, monkeypatch):
    folder = write_configs(tmp_path / "project" / "configs").parent
    (folder / "configs/breaking_module.py").write_text(BREAKING)
    (folder / "configs/backend/breaking.yaml").write_text("_target_: breaking_module.breaking")
    (folder / "configs/scenario/importing.yaml").write_text("_target_: breaking_module.case")
    write_case(folder, CASE)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    return folder


def test_check_says_what_got_worse_and_its_file_can_be_rerun_from_anywhere(project, capfd, monkeypatch):
    flags = ["--backend", "breaking", *QUICK, "-cd", str(project / "configs"), "--output", "../out"]
    assert main(["check", str(project / "model.py"), "--torch", BOTH, *flags]) == 1
    ending = f"What got worse model, breaking, first_order: ok in torch {RUNNING}, wrong in torch {LATER}."
    assert " ".join(capfd.readouterr().out.split()).endswith(ending)
    out = project.with_name("out")
    text = (out / "results.json").read_text()
    cells = json.loads(text)["cells"]
    assert [cell["environment"]["torch"].partition("+")[0] for cell in cells] == [RUNNING, LATER]
    assert shlex.split(cells[1]["command"])[-2:] == ["--torch", LATER]
    assert "numpy" in cells[1]["environment"]["packages"] and str(project.parent) not in text
    assert "1 got worse and 0 got better" in (out / "index.html").read_text()

    monkeypatch.chdir(project.parent)
    assert main(["rerun", "out"]) == 0
    assert "2 of 2 cells" in capfd.readouterr().out
    assert main(["rerun", "out/results.json", "--output", "out"]) == 2
    assert (out / "results.json").read_text() == text


def test_a_fault_that_one_release_has_stays_accepted(project, capfd):
    (project / "known.yaml").write_text(
        "- {case: model, backend: breaking, probe: first_order, reason: Mine.}\n"
    )
    flags = [
        "--backend",
        "breaking",
        *QUICK,
        "-cd",
        "configs",
        "--accept",
        "known.yaml",
        "--record",
        "--json",
    ]
    assert main(["check", "model.py", "--torch", BOTH, *flags]) == 0
    said = capfd.readouterr()
    assert [cell["verdict"] for cell in json.loads(said.out)["cells"]] == ["ok", "wrong"]
    assert "Mine." in (project / "known.yaml").read_text() and "gone" not in said.err


def test_a_sweep_names_a_case_that_a_release_cannot_import_and_resumes(project, capfd):
    words = ["run", "-cd", "configs", "scenario=[tiny,importing]", "backend=eager", "probe=first_order"]
    words += ["timing=false", "output=out"]
    assert main([*words, f"torch={RUNNING}"]) == 0
    assert main([*words, f"torch={BOTH}", "-m", "hydra/launcher=joblib"]) == 1
    assert "2 run now, 2 kept from before" in capfd.readouterr().out
    cells = {(cell.scenario, cell.release): cell for cell in load_results("out").cells}
    failed = cells.pop(("importing", LATER))
    assert [cell.verdict for cell in cells.values()] == ["ok"] * 3
    assert (
        failed.verdict == "unavailable" and f"cannot be imported or run under torch {LATER}" in failed.detail
    )
    assert "'removed' from 'torch' (torch/__init__.py)" in failed.detail


def test_explain_takes_one_release(project, capfd):
    (project / "configs/backend/mended.yaml").write_text("_target_: breaking_module.mended")
    words = ["explain", "model.py", "--backend", "mended", "--probe", "first_order", "-cd", "configs"]
    assert main([*words, "--torch", BOTH]) == 2
    assert main([*words, "--torch", LATER, "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["verdict"] == "ok"


def test_rerun_repeats_an_experiments_own_scenario_and_fails_on_another_verdict(project, capfd):
    (project / "configs/experiment").mkdir()
    (project / "configs/experiment/own.yaml").write_text(
        "inline_scenarios: {mine: {_target_: tiny_module.case}}\nbackend: eager,doubling\nprobe: first_order"
    )
    main(["run", "-cd", "configs", "experiment=own", "timing=false", "output=out"])
    stored = load_results("out")
    eager, doubling = stored.cells
    # As an earlier gradgauge stored it: without packages, and with the path of another checkout.
    command = doubling.command.replace("--config-dir configs", "--config-dir /gone/project/configs")
    environment = {key: value for key, value in stored.environment.items() if "packages" not in key}
    cells = (
        eager,
        replace(doubling, verdict=Verdict.OK, command=command),
        replace(eager, probe="x", command=None, backend="b"),
    )
    save_results(replace(stored, environment=environment, cells=cells), project / "old.json")
    capfd.readouterr()
    assert main(["rerun", "old.json"]) == 1
    said = " ".join(capfd.readouterr().out.split())
    assert "mine, doubling, first_order: ok in the file, wrong now" in said
    assert "records no packages" in said and "Not repeated 1 cell" in said and "1 of 3 cells" in said
