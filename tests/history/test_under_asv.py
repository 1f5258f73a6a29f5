import re

from gradgauge.history.archive import read_archive
from tiny_configs import write_configs
from tiny_index import TinyIndex

CONFIG = {
    "version": 1,
    "repo": ".",
    "branches": ["main"],
    "plugins": [".gradgauge.history.environment"],
    "environment_type": "current",
    "launch_method": "forkserver",
}
BENCHMARKS = """
from gradgauge.history import case_benchmarks

globals().update(case_benchmarks("cases/model.py", backends="make_fx", probes="first_order", timing=False))
"""
CASE = """
import torch
from layers import activation

def case():
    return activation, (torch.randn(4, requires_grad=True),)
"""
SOUND = "def activation(x):\n    return x.sin()\n"
# A trace of the forward loses the hook.
BROKEN = """
def activation(x):
    y = x.sin()
    if y.requires_grad:
        y.register_hook(lambda gradient: 2 * gradient)
    return y * 3
"""


def test_continuous_flags_and_find_names_the_commit_that_broke_a_gradient(scratch):
    files = {"asv.conf.json": CONFIG, "benchmarks/__init__.py": "", "benchmarks/gradients.py": BENCHMARKS}
    first = scratch.commit({**files, "cases/model.py": CASE, "src/layers.py": SOUND})
    scratch.commit({"README": "one"})
    culprit = scratch.commit({"src/layers.py": BROKEN})
    scratch.commit({"README": "two"})
    assert scratch.python("asv", "machine", "--yes").returncode == 0

    flagged = scratch.python("asv", "continuous", first, "main")
    assert flagged.returncode == 1, flagged.stdout
    assert re.search(r"\+ +\| +0 +\| +9 .*model\.make_fx\.track_fault\('first_order'\)", flagged.stdout)

    found = scratch.python("asv", "find", f"{first}..main", "model.make_fx.track_fault")
    assert f"Greatest regression found: {culprit[:8]}" in found.stdout
    assert [run.cells[0].verdict for run in read_archive(scratch.root / "results")].count("wrong") == 2


def test_the_quick_pass_fails_when_a_cell_starts_to_crash(scratch):
    write_configs(scratch.root / "configs")
    benchmarks = (
        "from pathlib import Path\nfrom gradgauge.history import matrix_benchmarks\n"
        "configs = Path(__file__).parents[1] / 'configs'\n"
        "globals().update(matrix_benchmarks(['scenario=tiny', 'backend=unchanged'], config_dir=configs))"
    )
    scratch.commit(
        {
            "asv.conf.json": {**CONFIG, "selections": {"quick": ["track_fault"]}},
            "benchmarks/__init__.py": "",
            "benchmarks/matrix.py": benchmarks,
            "record.yaml": "tiny: {unchanged: {first_order: ok}}",
        }
    )
    passed = scratch.python("gradgauge.history", "check", "--expected", "record.yaml")
    assert passed.returncode == 0, passed.stdout
    (scratch.root / "configs/backend/unchanged.yaml").write_text("_target_: tiny_module.dying")
    failed = scratch.python("gradgauge.history", "check", "--expected", "record.yaml")
    assert failed.returncode == 1
    assert "tiny, unchanged, first_order: crash, where the record has ok" in failed.stdout
    assert not (scratch.root / "results").exists()


def test_a_matrix_of_releases_runs_each_commit_under_each(scratch, tmp_path):
    index = TinyIndex(tmp_path)
    index.add("torch", "3.0.0")
    scratch.variables |= index.variables
    config = {**CONFIG, "matrix": {"req": {"torch": ["3.0"]}}}
    benchmark = "def track_major():\n    import torch\n    return int(torch.__version__[0])\n"
    scratch.commit({"asv.conf.json": config, "benchmarks/__init__.py": "", "benchmarks/own.py": benchmark})
    assert scratch.python("asv", "machine", "--yes").returncode == 0
    done = scratch.python("asv", "run")
    assert re.search(r"own\.track_major +3\n", done.stdout), done.stdout
    assert [run.environment["torch"] for run in read_archive(scratch.root / "results")] == ["3.0.0"]
