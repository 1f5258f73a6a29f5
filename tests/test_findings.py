"""The committed findings follow the corpus, and their scripts do what the page says."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tools" / "findings.py")))


def test_every_fault_has_its_text_and_its_row():
    for finding in tool.findings():
        assert finding.file.read_text(encoding="utf-8") == finding.text(finding.stored_script())
    assert (tool.FOLDER / "README.md").read_text(encoding="utf-8") == tool.index()


@pytest.mark.parametrize("name", ["jit_clamp_limit_dropped", "solve_over_forward"])
def test_a_pasted_script_shows_its_fault(name, tmp_path):
    (finding,) = (each for each in tool.findings() if each.name == name)
    (script := tmp_path / "pasted.py").write_text(finding.stored_script(), encoding="utf-8")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout.splitlines()[-1]) == (1, "The fault shows.")
