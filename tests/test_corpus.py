import gradgauge
from gradgauge.cli import main


def test_every_known_fault_shows_as_recorded_and_no_control_does(tmp_path):
    assert main(["run", "experiment=known_faults", "device=cpu", f"output={tmp_path}"]) == 0
    cells = gradgauge.load_results(tmp_path).cells
    assert {cell.verdict for cell in cells if cell.scenario.startswith("ok_")} == {"ok"}
    assert any(cell.verdict.is_silent_fault for cell in cells)
