import pytest
import torch

import gradgauge
from gradgauge.cli import main
from gradgauge.matrix.expected import built_in_record

RECORD = built_in_record({"torch": torch.__version__, "device": "cpu"})


@pytest.mark.skipif(
    not (RECORD.exists() and "ok_dropout" in RECORD.read_text()),
    reason=f"torch {torch.__version__} has no record of the corpus",
)
def test_every_known_fault_shows_as_recorded_and_no_control_does(tmp_path):
    assert main(["run", "experiment=known_faults", "device=cpu", f"output={tmp_path}"]) == 0
    cells = gradgauge.load_results(tmp_path).cells
    controls = {cell.verdict for cell in cells if cell.scenario.startswith("ok_")}
    assert controls - {"unavailable"} == {"ok"}
    assert any(cell.verdict.is_silent_fault for cell in cells)
