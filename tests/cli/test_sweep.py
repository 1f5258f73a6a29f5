import subprocess
import sys
import time

import pytest

from gradgauge import load_results
from gradgauge.cli import main
from gradgauge.matrix.sweep import Sweep
from gradgauge.results import Cell, Results, Verdict
from gradgauge.runner.catalog import Catalog
from tiny_configs import write_configs

pytestmark = pytest.mark.all_cores


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = write_configs(tmp_path / "configs")
    return lambda typed: ["run", "-cd", str(configs), "output=out", "timing=false", *typed.split()]


def command(words):
    return [sys.executable, "-m", "gradgauge", *words]


def test_a_sweep_ends_in_one_file_one_page_and_one_summary(words, tmp_path, capsys):
    assert main(words("-m scenario=tiny backend=dying,unchanged size=small,large dtype=float32,float64")) == 0
    cells = load_results("out").cells
    assert {(cell.backend, cell.params["size"], cell.params["dtype"], cell.verdict) for cell in cells} == {
        (backend, size, dtype, verdict)
        for backend, verdict in (("dying", "crash"), ("unchanged", "ok"))
        for size in ("small", "large")
        for dtype in ("float32", "float64")
    }
    assert [path.name for path in tmp_path.rglob("results.json")] == ["results.json"]
    assert (tmp_path / "out" / "index.html").exists()
    assert capsys.readouterr().out.count("Verdicts") == 1


def test_run_again_it_keeps_cells_and_timings_unless_told_not_to(words, capsys):
    typed = "-m scenario=tiny backend=unchanged timing=true timing_seconds=0.01"
    main(words(f"{typed} seed=0"))
    first = load_results("out")
    assert main(words(f"{typed} seed=0,1")) == 0
    assert "1 run now, 1 kept" in capsys.readouterr().out
    second = load_results("out")
    assert (len(second.cells), len(second.timings)) == (2, 2)
    assert (second.cells[0], second.timings[0]) == (first.cells[0], first.timings[0])
    main(words(f"{typed} seed=0 resume=false"))
    assert load_results("out").cells[0].call_seconds != first.cells[0].call_seconds


def test_100_cells_killed_half_way_end_complete_with_none_repeated(words, tmp_path):
    probes = "[first_order,second_order,switch,reshape,reload]"
    typed = words(f"-m scenario=tiny backend=[unchanged,doubling] probe={probes} seed=range(10) workers=1")
    file = tmp_path / "out" / "results.json"
    with subprocess.Popen(command(typed)) as sweep:
        while sweep.poll() is None and not (file.exists() and len(load_results(file).cells) >= 50):
            time.sleep(0.2)
        sweep.kill()
    finished = load_results(file).cells
    assert 50 <= len(finished) < 100
    assert main(typed) == 1  # for the backend that doubles
    cells = load_results(file).cells
    assert len({cell.key for cell in cells}) == 100
    # A cell holds the durations of its calls, which no second run would reproduce.
    assert any(cell.call_seconds for cell in finished)
    assert cells[: len(finished)] == finished


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launchers_jobs_merge_and_a_departure_in_one_fails_the_sweep(words, tmp_path, launcher):
    (tmp_path / "record.yaml").write_text("tiny: {doubling: {first_order: ok}}")
    typed = f"-m scenario=tiny backend=unchanged,doubling expected=record.yaml hydra/launcher={launcher}"
    done = subprocess.run(command(words(typed)), capture_output=True, text=True)
    assert "wrong, where the record has ok" in done.stdout, done.stderr
    assert done.returncode == 1
    assert {cell.backend: cell.verdict for cell in load_results("out").cells} == {
        "unchanged": "ok",
        "doubling": "wrong",
    }


def test_a_job_under_submitit_local_sees_the_gpus_that_the_sweep_sees(words, tmp_path, monkeypatch):
    (tmp_path / "configs/backend/telling.yaml").write_text("_target_: telling_module.tell")
    (tmp_path / "configs/telling_module.py").write_text(
        "import os\ndef tell(fn):\n    raise ValueError(f\"GPUs: {os.getenv('CUDA_VISIBLE_DEVICES')}\")\n"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    typed = "-m scenario=tiny backend=telling device=cpu hydra/launcher=submitit_local"
    subprocess.run(command(words(typed)), capture_output=True)
    assert "GPUs: 1." in load_results("out").cells[0].detail


def test_a_job_that_its_launcher_loses_fails_the_sweep(words, tmp_path):
    (tmp_path / "configs/backend/fatal.yaml").write_text("_target_: fatal_module.kill_the_job")
    (tmp_path / "configs/fatal_module.py").write_text(
        "import psutil\ndef kill_the_job(fn):\n"
        "    ancestors = psutil.Process().parents()\n"
        "    next(each for each in ancestors if 'gradgauge.runner.server' not in each.cmdline()).kill()\n"
        "    return fn\n"
    )
    typed = "-m scenario=tiny backend=fatal hydra/launcher=joblib hydra.launcher.n_jobs=2"
    done = subprocess.run(command(words(typed)), capture_output=True, text=True)
    assert done.returncode == 1
    assert "The launcher lost a job" in done.stderr
    assert "Cells still missing: 1" in done.stderr
    assert "Traceback" not in done.stderr


def test_an_unusable_scenario_exits_2_after_the_other_jobs_have_run(words, capsys):
    assert main(words("-m scenario=refusing,tiny backend=unchanged probe=first_order")) == 2
    assert "no such data" in " ".join(capsys.readouterr().err.split())
    assert [cell.scenario for cell in load_results("out").cells] == ["tiny"]


def test_a_users_experiment_sweeps_without_the_flag(words, tmp_path):
    (tmp_path / "configs/experiment").mkdir()
    (tmp_path / "configs/experiment/seeds.yaml").write_text(
        "# @package _global_\nscenarios: tiny\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {backend: unchanged, seed: '3,4'}}}"
    )
    assert main(words("experiment=seeds")) == 0
    assert [cell.params["seed"] for cell in load_results("out").cells] == [3, 4]


def test_the_cells_that_only_a_gpu_node_planned_are_in_the_summary(monkeypatch):
    monkeypatch.setattr("gradgauge.matrix.gpu._torch_has_gpu", lambda: True)
    ((_, on_node),) = Sweep.of(["scenario=forces"], Catalog()).jobs
    cells = [
        Cell(**x.identity("cuda"), probe=probe, verdict=Verdict.OK) for x in on_node for probe in x.probes
    ]
    monkeypatch.setattr("gradgauge.matrix.gpu._torch_has_gpu", lambda: False)
    chosen, missing = Sweep.of(["scenario=forces"], Catalog()).select(Results({}, tuple(cells)))
    assert "tensorrt" in {cell.backend for cell in chosen.cells}
    assert (len(chosen.cells), missing) == (len(cells), 0)
