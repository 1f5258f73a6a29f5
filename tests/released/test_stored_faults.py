"""Results, accepted faults and a case file from commit b6bc9da. None of these files may be made anew."""

import json
import shutil
from pathlib import Path

import pytest
from torch._inductor import config

from gradgauge import load_results
from gradgauge.cli import main
from gradgauge.diagnosis.watching.ledger import Ledger
from gradgauge.results import dumps

STORED = Path(__file__).parent / "b6bc9da"


@pytest.mark.parametrize("name", ["check.json", "watch.json"])
def test_a_results_file_opens_whole(name):
    assert json.loads(dumps(load_results(STORED / name))) == json.loads((STORED / name).read_text())


def test_a_watched_fault_outlives_a_new_run_in_its_folder(tmp_path):
    shutil.copy(STORED / "watch.json", tmp_path / "results.json")
    Ledger(tmp_path).close()
    (old,), (kept,) = load_results(STORED / "watch.json").cells, load_results(tmp_path).cells
    assert (kept.key, kept.verdict, kept.detail) == (old.key, "wrong", old.detail)


@pytest.mark.skipif(
    not hasattr(config, "deterministic"), reason="this torch lacks a setting that the file sets"
)
def test_a_case_file_shows_its_fault_and_the_file_that_accepted_it_still_does(capsys):
    """Only the folder that the case file puts on the import path was changed, to a relative one."""
    words = ["check", str(STORED / "Net_step_1.py"), "--backend", "aot_eager", "--probe", "first_order"]
    assert main([*words, "--no-timing"]) == 1
    assert "2.39997 at [1], where eager has 4.79993" in " ".join(capsys.readouterr().out.split())
    assert main([*words, "--no-timing", "--accept", str(STORED / "known.yaml")]) == 0
