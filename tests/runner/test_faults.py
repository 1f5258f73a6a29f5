"""A cell that misbehaves, or a run that is stopped, costs no finished cell and leaves no process."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import gradgauge
from commands import check_json, write_case
from gradgauge.cli import main
from gradgauge.results import Cell, Results, Verdict
from gradgauge.runner.output import OutputFolder
from planting import needs_torchscript

BACKENDS = """
import ctypes, os, psutil, subprocess, sys, time

def note(pid):
    with open(os.path.join(os.path.dirname(__file__), "pids"), "a") as pids:
        print(pid, file=pids)

def segfault(fn):
    ctypes.string_at(0)

def leave(fn):
    os._exit(0)

def litter(fn):
    note(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    return fn

def hang(fn):
    litter(fn)
    note(os.getpid())
    note(os.getppid())
    time.sleep(600)

def kill_server(fn):
    litter(fn)
    note(subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath}).pid)
    server = psutil.Process().parents()[int(os.environ["GENERATIONS_UP"]) - 1]
    assert "gradgauge.runner.server" in server.cmdline()
    server.kill()
    time.sleep(600)

def flood(fn):
    for _ in range(50_000):
        print("x" * 1000)
    return fn

def garble(fn):
    raise ValueError("no file caf" + chr(0xDCE9))

def gorge(fn):
    hoard = []
    for _ in range(60):
        hoard.append(b"x" * 2**25)
        time.sleep(0.02)
    return fn
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "misbehaving.py").write_text(BACKENDS)
    (tmp_path / "backend").mkdir()
    for name in ("segfault", "leave", "litter", "hang", "kill_server", "flood", "garble", "gorge"):
        (tmp_path / "backend" / f"{name}.yaml").write_text(f"_target_: misbehaving.{name}")
    write_case(tmp_path, "def case():\n    return torch.sin, (torch.ones(3, requires_grad=True),)")
    return tmp_path


def flags(folder, backends):
    return ["--config-dir", str(folder), "--backend", backends, "--output", str(folder / "out")]


def command(folder, backends):
    check = [
        sys.executable,
        "-m",
        "gradgauge",
        "check",
        folder / "model.py",
        "--probe",
        "first_order",
        "--no-timing",
    ]
    return [*check, *flags(folder, backends)]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def noted_pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()] if (folder / "pids").exists() else []


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("backend", "words"), [("segfault", "SIGSEGV"), ("leave", "exited with status 0")])
def test_a_crash_is_its_own_cells_verdict(folder, capsys, backend, words):
    status, cells = check_json(capsys, folder / "model.py", *flags(folder, f"{backend},eager"))
    assert (status, cells[backend]["verdict"], cells["eager"]["verdict"]) == (1, "crash", "ok")
    assert words in cells[backend]["detail"]
    assert "the backend was running call 1" in cells[backend]["detail"]


def test_a_crash_leaves_no_temporary_folder(folder):
    (temporary := folder / "tmp").mkdir()
    done = subprocess.run(command(folder, "segfault"), env=os.environ | {"TMPDIR": str(temporary)})
    assert done.returncode == 1
    assert [path.name for path in temporary.glob("gradgauge-*/") if "locks" not in path.name] == []


@pytest.mark.parametrize("survived", [(4, 3), None], ids=["on a probe's call", "on the case as given"])
def test_a_crash_of_eager_is_not_the_backends(tmp_path, capsys, survived):
    (case := tmp_path / "fixed_size.py").write_text(
        "import os, torch\n"
        "def fn(x):\n"
        f"    return x.sin() if x.shape == {survived} else os._exit(1)\n"
        "def case():\n"
        "    return fn, (torch.randn(4, 3, requires_grad=True),)\n"
    )
    _, cells = check_json(capsys, case, "--backend", "eager,aot_eager", "--probe", "reshape")
    assert (cells["eager"]["verdict"], cells["aot_eager"]["verdict"]) == ("crash", "inconclusive")
    assert "while eager was running" in cells["aot_eager"]["detail"]


def test_a_hang_times_out_and_its_children_go_with_it(folder, capsys):
    _, cells = check_json(capsys, folder / "model.py", *flags(folder, "hang,eager"), "--timeout", "5")
    assert (cells["hang"]["verdict"], cells["eager"]["verdict"]) == ("timeout", "ok")
    assert all(map(is_gone, noted_pids(folder)[:2]))


@needs_torchscript
def test_a_fuser_whose_interpreter_ran_out_of_time_is_not_timed(tmp_path):
    class Slow(torch.nn.Tanh):
        def __prepare_scriptable__(self):
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)

    options = {"backends": ["fuser_nnc"], "probes": "first_order", "timing": True, "timeout": 2}
    (cell,) = gradgauge.check(Slow(), torch.ones(3, requires_grad=True), **options).cells
    assert "run in an interpreter" in cell.detail
    assert len(list(tmp_path.iterdir())) == 1


def test_a_finished_cell_leaves_no_children(folder, capsys):
    assert check_json(capsys, folder / "model.py", *flags(folder, "litter"))[0] == 0
    assert [is_gone(pid) for pid in noted_pids(folder)] == [True]


@pytest.mark.parametrize("generations", ["1", "2"])
def test_a_cells_children_end_when_the_fork_server_is_killed(folder, capsys, monkeypatch, generations):
    monkeypatch.setenv("GENERATIONS_UP", generations)
    _, cells = check_json(capsys, folder / "model.py", *flags(folder, "kill_server"))
    assert cells["kill_server"]["detail"] == "The fork server died during this cell."
    assert [is_gone(pid) for pid in noted_pids(folder)] == [True, True]


def test_an_error_with_a_lone_surrogate_gets_its_reproducer(folder):
    cell = ["--config-dir", str(folder), "--backend", "garble", "--probe", "first_order", "--full"]
    assert main(["repro", str(folder / "model.py"), *cell, "--output", str(folder / "script.py")]) == 0
    assert b"ValueError: no file caf\\udce9" in (folder / "script.py").read_bytes()


def test_a_flood_of_output_is_cut_short_in_the_log(folder, capsys):
    assert check_json(capsys, folder / "model.py", *flags(folder, "flood"))[0] == 0
    log = (folder / "out" / "compiler.log").read_text()
    assert "left out" in log
    assert len(log) < 2**21


def test_a_cell_that_exhausts_memory_is_stopped(folder, capsys, monkeypatch):
    monkeypatch.setenv("GRADGAUGE_MEMORY_GIB", "1")
    _, cells = check_json(capsys, folder / "model.py", *flags(folder, "gorge,eager"))
    assert (cells["gorge"]["verdict"], cells["eager"]["verdict"]) == ("crash", "ok")
    assert "memory" in cells["gorge"]["detail"]


def test_an_interrupted_run_leaves_a_large_file_whole(folder):
    filler = Cell(scenario="earlier", backend="eager", probe="switch", verdict=Verdict.OK, detail="x" * 2**19)
    OutputFolder(folder / "out").add(Results({"torch": "1"}, (filler,)))
    run = subprocess.Popen(command(folder, "eager,hang"), stderr=subprocess.DEVNULL)
    eventually(lambda: len(gradgauge.load_results(folder / "out").cells) == 2)
    run.terminate()
    assert run.wait() == 128 + signal.SIGTERM
    document = json.loads((folder / "out" / "results.json").read_bytes())
    assert [cell["scenario"] for cell in document["cells"]] == ["earlier", "model"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_its_cells_and_leaves_no_process(folder, stop):
    run = subprocess.Popen(
        command(folder, "eager,hang"),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    eventually(lambda: len(noted_pids(folder)) == 3 and (folder / "out" / "results.json").exists())
    family = [child.pid for child in psutil.Process(run.pid).children(recursive=True)]
    os.kill(run.pid, stop)
    complaint = run.communicate()[1]
    eventually(lambda: all(map(is_gone, family)))
    assert [cell.verdict for cell in gradgauge.load_results(folder / "out").cells] == ["ok"]
    if stop != signal.SIGKILL:
        assert run.returncode == 128 + stop
        assert "Interrupted" in complaint
        assert "Traceback" not in complaint


def test_a_full_disk_is_named_and_spoils_nothing(folder, capsys):
    check_json(capsys, folder / "model.py", *flags(folder, "eager"))
    size = (folder / "out" / "results.json").stat().st_size
    run = subprocess.run(
        command(folder, "jit_trace"),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size + 10, size + 10)),
    )
    assert run.returncode == 2
    assert "Free some space" in run.stderr
    assert "jit_trace" in run.stderr  # the cell that could not be stored is still shown
    assert [cell.backend for cell in gradgauge.load_results(folder / "out").cells] == ["eager"]


def test_two_runs_can_share_an_output_folder(folder):
    runs = [
        subprocess.Popen(command(folder, backend), stdout=subprocess.DEVNULL)
        for backend in ("eager", "make_fx")
    ]
    assert [run.wait() for run in runs] == [0, 0]
    assert {cell.backend for cell in gradgauge.load_results(folder / "out").cells} == {"eager", "make_fx"}
