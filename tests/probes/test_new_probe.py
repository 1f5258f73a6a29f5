import os
import shutil
import subprocess
import sys
from pathlib import Path

from commands import write_case
from gradgauge import load_results
from planting import SLIPPING

ROOT = Path(__file__).parents[2]
PROBE = '''"""A backward from the first of two forwards."""

from gradgauge.steps.call import Call, Series
from gradgauge.steps.derivatives import Forward, Grad


def series(context):
    steps = Forward("early"), Forward("late", " of the late forward"), Grad(of="early")
    yield Series([Call("an early backward", steps)])
'''
COMMAND = "import sys, gradgauge.cli; sys.exit(gradgauge.cli.main())"


def test_one_short_file_gives_a_probe_its_verdict_its_place_on_the_page_and_its_reproducer(tmp_path):
    package = shutil.copytree(ROOT / "suite" / "gradgauge", tmp_path / "site" / "gradgauge")
    shutil.copytree(ROOT / "configs", package / "configs")
    (package / "probes" / "early_backward.py").write_text(PROBE)

    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(package.parent)}
        return subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, check=False).returncode

    case = write_case(tmp_path, f"{SLIPPING}\ncase = lambda: (slipping, torch.ones(3, requires_grad=True))\n")
    cell = case, "--backend", "aot_eager", "--probe", "early_backward"
    assert run("-c", COMMAND, "check", *cell, "--no-timing", "--output", "out") == 1
    assert [(each.probe, each.verdict) for each in load_results(tmp_path / "out").cells] == [
        ("early_backward", "wrong")
    ]
    assert "early_backward" in (tmp_path / "out" / "index.html").read_text("utf-8")
    assert run("-c", COMMAND, "repro", *cell, "--output", "script.py", "--full", "--budget", "0.001") == 0
    assert "grad(early, 'early', wrt)" in (tmp_path / "script.py").read_text()
