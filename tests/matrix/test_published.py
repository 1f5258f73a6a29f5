import runpy
from dataclasses import replace

import pytest

from gradgauge import load_results
from gradgauge.report.changes import Changes
from gradgauge.report.page.content import content
from gradgauge.report.runs import merged
from gradgauge.report.summary import Summary
from gradgauge.results import Results, Verdict
from gradgauge.results.uses import PROBES_OF_USE
from gradgauge.runner.catalog import Catalog


@pytest.fixture(scope="module")
def runs(request):
    return runpy.run_path(str(request.config.rootpath / "tools/build_site.py"))["published"]()


@pytest.fixture(scope="module", params=["full.json", "large.json"])
def matrix(request):
    return load_results(request.config.rootpath / "results" / request.param)


def test_each_committed_cell_has_its_scenarios_use(matrix):
    uses = {name: Catalog().scenario(name).use for name in {cell.scenario for cell in matrix.cells}}
    assert [cell for cell in matrix.cells if cell.use != uses[cell.scenario]] == []


def test_every_row_has_both_sizes_and_a_verdict_under_the_oldest_and_the_newest_torch(runs):
    held = {run.name: {cell.case_label for cell in run.results.cells} for run in runs}
    rows = (held["full.json"] | held["models-2.13.json"]) - {"dry_run", "partition"}
    assert {row.partition("/")[0] for row in rows} >= {*Catalog().files("scenario")} - {
        "dry_run",
        "partition",
    }
    assert rows - held["large.json"] == {"warmup_switch/identical_boxes", "warmup_switch/few_boxes"}  # tiny
    assert rows <= held["torch-2.8.json"] & held["torch-2.16.json"]


def test_a_file_is_listed_with_every_commit_that_it_was_measured_at(runs):
    for run in runs:
        assert all(run.results.environment_of(row)["commit"][:10] in run.label for row in run.results.rows)


def test_no_square_shows_a_cell_of_another_release(runs):
    results = merged(runs)
    assert {results.environment_of(cell)["torch"] for cell in results.cells} == {"2.13.0+cpu"}


def test_no_squares_verdict_star_or_figure_contradicts_its_cells(runs):
    results = merged(runs)
    rows = content(Summary.of(results), Changes.of(runs), [], runs)["rows"]
    timings = {timing.pair: timing for timing in results.timings}
    for row in rows:
        speeds = {"eager": 1.0}
        for square in row["squares"]:
            own = [results.cells[number] for number in square["own"]]
            small = [
                cell
                for cell in results.cells
                if (cell.case_label, cell.backend) == (own[0].case_label, own[0].backend)
                and cell.params["size"] == "small"
            ]
            by_probe = {cell.probe: cell.verdict for cell in (*small, *own)}
            verdicts = {
                x for probe, x in by_probe.items() if probe in PROBES_OF_USE.get(row["use"], by_probe)
            }
            faults = {verdict for verdict in verdicts if verdict.is_fault}
            is_right = Verdict.OK in verdicts and not faults and Verdict.NOT_COMPILED not in verdicts
            assert (square["kind"] == "silent") == any(verdict.is_silent_fault for verdict in faults)
            assert (square["kind"] == "pass") == (square["objection"] is None) == is_right
            assert set(square["failing"]) <= {probe for probe, x in by_probe.items() if x in faults}
            timing = timings.get(own[0].pair)
            assert square["speedup"] == (timing and timing.speedup)
            if is_right and timing and timing.speedup_interval[0] > 1 and timing.backend != "eager":
                speeds[timing.backend] = timing.speedup
        if any(square["speedup"] for square in row["squares"]):
            assert row["winner"] == max(speeds, key=speeds.get), row["label"]


def test_every_backend_that_is_right_on_a_timed_scenario_has_its_timing(matrix):
    timed = {timing.scenario for timing in matrix.timings}
    right = {cell.pair for cell in matrix.cells if cell.scenario in timed and not matrix.objection(cell)}
    untimed = right - {timing.pair for timing in matrix.timings}
    assert {backend for _, backend, _ in untimed} <= {"fuser_nnc"}  # whose interpreter is too slow to time


def test_no_cell_of_the_committed_matrix_failed_for_a_reason_of_gradgauges(matrix):
    ours = [cell for cell in matrix.cells if "gradgauge could not go on" in cell.detail]
    assert ours + [cell for cell in matrix.cells if cell.verdict is Verdict.CRASH] == []


def test_rows_of_two_releases_are_not_compacted_into_one(request, tmp_path):
    write_compact = runpy.run_path(str(request.config.rootpath / "tools/compact.py"))["write_compact"]
    cell = load_results(request.config.rootpath / "results" / "torch-2.8.json").cells[0]
    cells = [replace(cell, params={"torch": x}, environment={"torch": x}) for x in ("2.8.0", "2.16.0")]
    with pytest.raises(SystemExit, match="one release"):
        write_compact(Results({}).with_rows(cells), tmp_path / "both.json")
    write_compact(Results({}).with_rows(cells[:1]), tmp_path / "one.json")
    assert [path.name for path in tmp_path.iterdir()] == ["one.json"]
