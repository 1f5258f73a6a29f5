from gradgauge.report.changes import Changes
from gradgauge.report.runs import Run
from gradgauge.results import Cell, Results, Timing, Verdict


def run(torch, scenario, verdict, speedup=2.0):
    row = {"scenario": scenario, "backend": "inductor"}
    cell = Cell(**row, probe="switch", verdict=Verdict(verdict))
    timing = Timing(**row, seconds=1, speedup=speedup, speedup_interval=(speedup, speedup), compile_seconds=1)
    return Run(f"{scenario}-{verdict}", Results({"torch": torch}, (cell,), (timing,)))


def test_files_of_one_torch_version_share_a_column_and_what_got_worse_comes_first():
    runs = [
        run("2.8", "a", "error"),
        run("2.8", "b", "ok"),
        run("2.13", "a", "ok"),
        run("2.13", "b", "wrong"),
    ]
    changes = Changes.of(runs)
    assert changes.versions == ["torch 2.8", "torch 2.13"]
    assert [(cell.latest.scenario, cell.direction) for cell in changes.cells] == [
        ("b", "worse"),
        ("a", "better"),
    ]


def test_releases_come_in_their_order_and_each_step_has_its_direction():
    changes = Changes.of([run("2.13", "a", "wrong"), run("2.16", "a", "ok"), run("2.8", "a", "ok")])
    assert changes.versions == ["torch 2.8", "torch 2.13", "torch 2.16"]
    assert list(changes.of_verdicts("worse")) == [
        "a, inductor, switch: ok in torch 2.8, wrong in torch 2.13."
    ]
    assert list(changes.of_verdicts("better")) == [
        "a, inductor, switch: wrong in torch 2.13, ok in torch 2.16."
    ]


def test_a_cell_that_was_not_judged_is_neither_better_nor_worse():
    runs = [run("2.8", "a", "wrong"), run("2.16", "a", "unavailable"), run("2.16", "b", "error")]
    changes = Changes.of(runs)
    assert (changes.cells, changes.headline) == ([], "0 of 2 cells could be compared. No speed was compared.")
    assert [sentence.strip() for sentence in changes.not_compared] == [
        "torch 2.8, 1 cell (b; inductor): not run.",
        "torch 2.16, 1 cell (a; inductor): unavailable.",
    ]
    partly = Changes.of([*runs, run("2.13", "a", "error")])
    assert "1 of them only between some versions: 0 got worse and 1 got better" in partly.headline


def test_files_that_repeat_a_cell_under_one_version_keep_their_own_columns():
    changes = Changes.of([run("2.8", "a", "ok"), run("2.13", "a", "wrong"), run("2.13", "a", "error")])
    assert (changes.by_torch, changes.versions) == (False, ["a-ok", "a-wrong", "a-error"])


def test_a_changed_speed_is_listed_only_for_a_backend_that_is_right():
    ((_, _, change),) = Changes.of([run("2.8", "a", "ok"), run("2.13", "a", "ok", 1.0)]).speeds
    assert change.factor == 2
    assert Changes.of([run("2.8", "a", "ok"), run("2.13", "a", "wrong", 9.0)]).speeds == []
