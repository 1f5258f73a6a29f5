from pathlib import Path

from gradgauge.history.archive import newest_regressions, read_archive
from gradgauge.history.table import known_fault_table
from gradgauge.results import Cell, Results, Verdict
from gradgauge.runner.catalog import known_faults

RESULTS = Path(__file__).parents[2] / "results"


def run(torch, commit, **verdicts):
    cells = [
        Cell(scenario=name, backend="b", probe="p", verdict=Verdict(word)) for name, word in verdicts.items()
    ]
    return Results({"torch": torch, "commit": commit}, tuple(cells))


def test_the_table_has_each_versions_newest_verdict_with_versions_in_numeric_order():
    runs = [
        run("2.13.0", "old", fixed="wrong", lasting="dropped"),
        run("2.8.0", "old", fixed="wrong", unrelated="ok"),
        run("2.13.0", "new", fixed="ok"),
    ]
    table = known_fault_table(runs, ["fixed", "lasting"])
    assert "| 2.8.0 | 2.13.0 |" in table
    assert "| `fixed` | `b` | `p` | **wrong** | ok |" in table
    assert "| `lasting` | `b` | `p` | not run | **dropped** |" in table
    assert "unrelated" not in table


def test_only_a_verdict_that_grew_graver_under_one_torch_version_is_a_regression():
    runs = [
        run("2.8.0", "first", broken="ok", lasting="wrong"),
        run("2.13.0", "first", lasting="ok"),
        run("2.8.0", "partial", lasting="wrong"),
        run("2.8.0", "last", broken="crash", lasting="wrong", added="wrong"),
    ]
    assert list(newest_regressions(runs)) == ["torch 2.8.0, last: broken, b, p: ok -> crash"]


def test_a_build_of_torch_is_not_held_to_another_of_the_same_version():
    runs = [run("2.8.0", "first", differing="ok"), run("2.8.0", "last", differing="wrong")]
    for each, name in zip(runs, ("conda", "wheel"), strict=True):
        each.environment["name"] = name
    assert list(newest_regressions(runs)) == []


def test_the_committed_table_is_what_the_committed_results_give():
    table = known_fault_table(read_archive(RESULTS / "asv"), known_faults())
    assert table == (RESULTS / "known_faults.md").read_text(encoding="utf-8")
