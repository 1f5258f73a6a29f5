"""The committed findings follow the corpus, and their scripts do what the page says."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from gradgauge.diagnosis.repro.short.writing import drafts


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "tools")
    return import_module("findings")


def test_every_fault_has_its_text_and_its_row(tool):
    for finding in tool.findings():
        assert finding.file.read_text(encoding="utf-8") == finding.text(finding.stored_script())
        assert set(finding.runs) == set(tool.RELEASES) and finding.runs[tool.SHRUNK_UNDER] == "fails"
    assert (tool.FOLDER / "README.md").read_text(encoding="utf-8") == tool.index()


def test_no_script_still_fails_where_its_fault_is_mended(tool):
    later = tool.RELEASES[tool.RELEASES.index(tool.SHRUNK_UNDER) :]
    for finding in tool.findings():
        mended = [release for release in later if finding.verdicts.get(release) == "ok"]
        assert {finding.runs[release] for release in mended} <= {"passes"}, finding.name


def test_a_gradient_that_is_stopped_on_purpose_gets_no_gradcheck(tool):
    (finding,) = (each for each in tool.findings() if each.name == "embedding_bag_frequency")
    assert "FrozenStops" in finding.stored_script() and drafts(finding.stored_script()) == []


def test_nine_scripts_in_ten_fit_a_screen(tool):
    fits = [len(finding.stored_script().splitlines()) <= 30 for finding in tool.findings()]
    assert sum(fits) >= 0.9 * len(fits)


@pytest.mark.parametrize("name", ["jit_clamp_limit_dropped", "solve_over_forward"])
def test_a_pasted_script_shows_its_fault_where_the_record_has_it(tool, name, tmp_path):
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
