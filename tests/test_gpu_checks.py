"""`make gpu` goes on where it stopped."""

import importlib
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from gradgauge.results import Cell, Results, Verdict, load_results, save_results

TOOLS = Path(__file__).parents[1] / "tools"


@pytest.fixture
def gpu_checks(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return importlib.import_module("gpu_checks")


def test_a_call_that_runs_out_of_time_is_finished_from_its_one_archive(gpu_checks, monkeypatch, tmp_path):
    log = tmp_path / "log"

    def call(seconds, **programs):
        note = f"open({str(log)!r}, 'a').write"
        noted = {name: ["-c", f"{note}('{name} '); {code}"] for name, code in programs.items()}
        monkeypatch.setattr(gpu_checks, "steps", lambda *_: noted)
        earlier = [f"--earlier={archive}" for archive in tmp_path.glob("out-*/*")]
        output = f"--output={tmp_path}/out-{seconds}"
        monkeypatch.setattr(sys, "argv", ["", "--device=cpu", output, f"--seconds={seconds}", *earlier])
        return gpu_checks.main()

    assert call(3, first="exit(1)", second="import time; time.sleep(60)", third="") == gpu_checks.UNFINISHED
    assert call(60, first="", second="", third="") == 1  # the first call's failure still counts
    assert log.read_text().split() == ["first", "second", "second", "third"]


def test_each_tests_outcome_is_stored_and_no_test_runs_twice(gpu_checks, tmp_path):
    stored, ran = tmp_path / "tests.jsonl", tmp_path / "ran"
    source = f"def test_old():\n    open({str(ran)!r}, 'a').write('x')\n"
    for more in ("", "def test_new():\n    assert False\n"):
        (tmp_path / "test_it.py").write_text(source + more)
        command = [sys.executable, "-m", "pytest", "--numprocesses=1", "-p", "resumable_tests"]
        command += [f"--outcomes={stored}", "--longest=60"]
        subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(TOOLS)}, capture_output=True)
    assert gpu_checks.outcomes(stored) == {"test_it.py::test_old": "passed", "test_it.py::test_new": "failed"}
    assert ran.read_text() == "x"


@pytest.mark.parametrize("gpu", ["NVIDIA H100", "an imitation, not a GPU", None])
def test_only_a_real_gpus_archive_becomes_results(gpu_checks, tmp_path, gpu):
    cell = Cell(scenario="forces", backend="eager", probe="first_order", verdict=Verdict.OK)
    save_results(Results({"torch": "2.11.0+cu130", "gpu": gpu}, (cell,)), tmp_path / "results.json")
    gpu_checks.gpu_archive.pack(tmp_path, tmp_path / "visit.zip")
    (tmp_path / "results").mkdir()
    with nullcontext() if gpu == "NVIDIA H100" else pytest.raises(SystemExit, match="no GPU"):
        gpu_checks.gpu_archive.publish(tmp_path / "visit.zip", tmp_path)
        assert load_results(tmp_path / "results/torch-2.11-cuda.json").cells == (cell,)
