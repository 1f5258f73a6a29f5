import pytest

from gradgauge.report import overview, terminal
from gradgauge.report.summary import Summary
from gradgauge.results import Cell, Results, Timing, Verdict


def test_a_pick_that_eager_would_beat_says_so():
    row = {"scenario": "model", "backend": "aot_eager"}
    cell = Cell(**row, probe="first_order", verdict=Verdict.OK)
    timing = Timing(**row, seconds=1, speedup=0.3, speedup_interval=(0.2, 0.4), compile_seconds=1)
    summary = Summary.of(Results({}, (cell,), (timing,)))
    assert summary.pick(summary.blocks[0]) == "aot_eager, slower than eager"


def rows(scenario, backend, *verdicts, timed=True):
    row = {"scenario": scenario, "backend": backend}
    cells = [Cell(**row, probe=str(n), verdict=Verdict(verdict)) for n, verdict in enumerate(verdicts)]
    return cells + [Timing(**row, seconds=1, speedup=1, speedup_interval=(1, 1), compile_seconds=1)] * timed


@pytest.mark.parametrize(
    ("verdicts", "timed", "untried"),
    [
        ((), False, ["inductor"]),
        ((), True, ["inductor"]),
        (("ok",), False, ["inductor"]),
        (("inconclusive",), True, ["inductor"]),
        (("ok", "inconclusive"), True, []),
        (("ok", "error"), False, []),
        (("not_compiled",), True, []),
        (("unavailable",), False, []),
    ],
)
def test_a_backend_counts_as_tried_only_if_it_is_known_whether_it_wins(verdicts, timed, untried):
    found = rows("forces", "eager", "ok") + rows("forces", "inductor", *verdicts, timed=timed)
    forces, other = Summary.of(Results({}).with_rows(found + rows("other", "inductor", "ok"))).blocks
    assert (forces.untried, other.untried) == (untried, [])  # each timing has eager as its baseline
    assert ("fastest" in forces.claim) == (not untried)


@pytest.mark.parametrize(
    "verdicts",
    [("error", "wrong"), ("not_compiled", "crash"), ("ok", "not_compiled"), ("inconclusive", "ok")],
)
def test_a_square_shows_the_gravest_verdict(verdicts):
    (block,) = Summary.of(Results({}).with_rows(rows("forces", "inductor", *verdicts))).blocks
    assert block.lines[0].gravest.verdict == verdicts[1]


def test_a_run_of_many_scenarios_takes_one_line_for_each(capsys):
    found = [row for n in range(16) for row in rows(f"[b]case{n}", "eager", "ok")]
    for backend, verdict in {"a": "wrong", "b": "dropped", "c": "crash"}.items():
        found += rows("[b]case3", backend, "ok", verdict)
    overview.show(Results({}).with_rows(found), terminal.console())
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 + 16
    assert lines[3 + 3].split() == ["[b]case3", "1", "of", "4", "a", "+1", "c", "eager"]


def test_a_row_is_judged_by_its_use_and_a_large_one_also_by_its_small_size():
    def cell(size, probe, verdict):
        row = {"scenario": "head", "backend": "inductor", "params": {"size": size}}
        return Cell(**row, probe=probe, verdict=Verdict(verdict), use="training")

    cells = [cell("small", "first_order", "ok"), cell("small", "second_order", "dropped")]
    large = cell("large", "first_order", "ok")
    assert Results({}, (*cells, large)).objection(large) is None
    assert (
        Results({}, (*cells, cell("small", "switch", "error"), large)).objection(large) == "error on switch"
    )
    assert Results({}, (cells[1],)).objection(cells[1]) == "dropped on second_order"
