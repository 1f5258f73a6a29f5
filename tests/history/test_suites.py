import itertools
import json
import math
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gradgauge.errors import UsageError
from gradgauge.history import case_benchmarks, matrix_benchmarks
from gradgauge.history.faults import fault_number
from gradgauge.results import Verdict
from tiny_configs import write_configs

ROOT = Path(__file__).parents[2]
# As under asv, figures are taken in a process that has run no op.
FIGURES = """
import json
from gradgauge.history import matrix_benchmarks

selections = ["scenario=tiny", "backend=unchanged,dying"], ["scenario=refusing", "backend=unchanged"]
common = ["timing_seconds=0.01", "probe=first_order"]
suite = matrix_benchmarks(*([*each, *common] for each in selections), config_dir="configs")
import gradgauge.runner.trial, torch._inductor.compile_fx
wanted = {name: track for name, track in suite.items() if not name.startswith("refusing.partition")}
print(json.dumps({name: track(*(axis[0] for axis in track.params)) for name, track in wanted.items()}))
"""


def test_asv_would_flag_every_step_from_ok_to_a_silent_fault():
    numbers = sorted(map(fault_number, Verdict))
    assert fault_number(Verdict.OK) == 0
    assert all(worse > 1.1 * better for better, worse in itertools.pairwise(numbers))
    assert {fault_number(verdict) for verdict in Verdict if verdict.is_silent_fault} == set(numbers[-3:])


def test_a_new_scenario_and_backend_are_tracked_with_no_further_edit(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    write_configs(tmp_path / "configs")
    names = runpy.run_path(str(tmp_path / "benchmarks" / "matrix.py"))
    assert "tiny.aot_eager.track_ratio_to_eager" in names
    assert "warmup_switch_few_boxes.doubling.track_fault" in names
    assert "force_loss_silent.aot_eager.track_fault" in names


def test_a_changed_config_starts_a_new_series_for_its_own_cells_only(tmp_path):
    def versions():
        suite = matrix_benchmarks(["scenario=tiny,pinn", "backend=eager,unchanged"], config_dir=tmp_path)
        return {name.rpartition(".")[0]: track.version for name, track in suite.items()}

    def changed_by(file, text):
        before = versions()
        (tmp_path / file).write_text(text)
        return {name for name, version in versions().items() if before[name] != version}

    write_configs(tmp_path)
    assert changed_by("backend/unchanged.yaml", "# a comment\n_target_: tiny_module.unchanged") == set()
    assert changed_by("backend/unchanged.yaml", "_target_: a.b") == {"tiny.unchanged", "pinn.unchanged"}
    assert changed_by("scenario/tiny.yaml", "_target_: tiny_module.case\nwidth: 4") == {
        "tiny.eager",
        "tiny.unchanged",
        "tiny.partition",
    }


def test_every_figure_is_a_number_and_a_cell_that_cannot_run_is_a_fault(tmp_path):
    write_configs(tmp_path / "configs")
    done = subprocess.run([sys.executable, "-c", FIGURES], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures = json.loads(done.stdout)
    assert figures["tiny.unchanged.track_fault"] == 0
    assert 0 <= figures["tiny.unchanged.track_gradient_error"] < 1
    for figure in ("seconds", "ratio_to_eager", "compile_seconds", "peak_bytes"):
        assert figures[f"tiny.unchanged.track_{figure}"] > 0
        assert math.isnan(figures[f"tiny.dying.track_{figure}"])
    assert figures["tiny.partition.track_left_in_torch"] == 0
    assert figures["tiny.dying.track_fault"] == fault_number(Verdict.CRASH)
    assert figures["refusing.unchanged.track_fault"] == fault_number(Verdict.ERROR)


@pytest.mark.parametrize(
    ("files", "remedy"),
    [([], "at least one case"), (["/model.py"], "repository's root"), (["a/m.py", "b/m.py"], "Rename")],
)
def test_cases_that_cannot_be_tracked_are_refused(files, remedy):
    with pytest.raises(UsageError, match=remedy):
        case_benchmarks(*files)


def test_two_settings_cannot_share_a_series():
    with pytest.raises(UsageError, match="selected twice"):
        matrix_benchmarks(["scenario=pinn"], ["scenario=pinn", "size=large"])
