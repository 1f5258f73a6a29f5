"""The committed findings follow the corpus, and their scripts do what the page says."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

tool = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "tools" / "findings.py")))


def test_every_fault_has_its_text_and_its_row():
    for finding in tool.findings():
        assert finding.file.read_text(encoding="utf-8") == finding.text(finding.stored_script())
    assert (tool.FOLDER / "README.md").read_text(encoding="utf-8") == tool.index()


@pytest.mark.parametrize("name", ["jit_clamp_limit_dropped", "solve_over_forward"])
def test_a_pasted_script_shows_its_fault_where_the_record_has_it(name, tmp_path):
    (finding,) = (each for each in tool.findings() if each.name == name)
    release = ".".join(torch.__version__.split(".")[:2])
    if release not in finding.verdicts:
        pytest.skip(f"torch {release} has no verdict on record for {finding.backend} on {name}")
    (script := tmp_path / "pasted.py").write_text(finding.stored_script(), encoding="utf-8")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    is_fault = finding.verdicts[release].is_fault
    assert ran.returncode == is_fault
    assert not is_fault or f"# {ran.stderr.partition('Error: ')[0].split()[-1]}Error: " in script.read_text(
        "utf-8"
    )
