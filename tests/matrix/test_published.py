import pytest

from gradgauge import load_results
from gradgauge.catalog import Catalog
from gradgauge.matrix.composition import compose_settings
from gradgauge.matrix.plan import plan
from gradgauge.results import Verdict

NOT_PUBLISHED = ("compiled_autograd", "precompile")  # as the manual says


@pytest.fixture(scope="module")
def matrix(request):
    return load_results(request.config.rootpath / "results/full.json")


def test_the_committed_matrix_holds_every_cell_of_the_experiment(matrix):
    pairings = plan(compose_settings(["experiment=full"], Catalog()), Catalog())
    planned = {
        (p.case.source.name, p.case.labels.get("variant"), p.backend.name, probe)
        for p in pairings
        for probe in p.probes
        if p.backend.name not in NOT_PUBLISHED
    }
    assert {(c.scenario, c.params.get("variant"), c.backend, c.probe) for c in matrix.cells} == planned


def test_every_backend_that_is_right_on_a_timed_scenario_has_its_timing(matrix):
    timed = {timing.scenario for timing in matrix.timings}
    right = {cell.pair for cell in matrix.cells if cell.scenario in timed and not matrix.objection(cell)}
    assert right - {timing.pair for timing in matrix.timings} == set()


def test_no_cell_of_the_committed_matrix_failed_for_a_reason_of_gradgauges(matrix):
    ours = [cell for cell in matrix.cells if "gradgauge could not go on" in cell.detail]
    assert ours + [cell for cell in matrix.cells if cell.verdict is Verdict.CRASH] == []
