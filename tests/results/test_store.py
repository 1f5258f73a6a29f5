import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gradgauge import load_results
from gradgauge.errors import UsageError
from gradgauge.results import Cell, Results, TensorError, Timing, Verdict, dumps, parsing, store
from gradgauge.results.comparison import compare

FORMAT_1 = Path(__file__).with_name("format_1.json")


def test_a_stored_format_1_file_opens_whole():
    assert json.loads(dumps(load_results(FORMAT_1))) == json.loads(FORMAT_1.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_reads_the_same(tmp_path, encoding):
    (tmp_path / "results.json").write_bytes(FORMAT_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_results(tmp_path) == load_results(FORMAT_1)


def test_an_infinite_error_is_stored_as_strict_json(tmp_path):
    cell = Cell(
        scenario="s",
        backend="b",
        probe="p",
        verdict=Verdict.WRONG,
        tensors=(TensorError("x", float("inf"), 1.0),),
    )
    store.save_results(Results({}, (cell,)), tmp_path / "r.json")
    json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert load_results(tmp_path / "r.json").cells == (cell,)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format": 1, "cells": [{"scen', "cut short"),
        ("[" * 100_000, "nests deeper"),
        ("[" * 40 + "]" * 40, "nests deeper"),
        ('{"format": 2, "cells": []}', "Upgrade gradgauge"),
        ('{"name": "package"}', "holds no gradgauge results"),
        ('{"format": 1, "environment": {}, "cells": [{"scenario": "s"}]}', "cells.0.backend"),
        ('{"format": 1' + "0" * 5000 + "}", "an integer of 5,001 digits"),
        ('{"format": 1, "cells": [], "environment": {"cores": 1' + "0" * 400 + "}}", "401 digits"),
        (" " * (2**20 + 1), "larger than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(parsing, "LARGEST_FILE_MIB", 1)
    (tmp_path / "r.json").write_text(content)
    with pytest.raises(UsageError, match=cause):
        load_results(tmp_path / "r.json")


_CELL = '{"scenario": "s", "backend": "b", "probe": "p", "verdict": "ok", "tensors": [%s]}'


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.parametrize(
    ("around", "count", "cause"),
    [("%s", 10**6, "cells.0.scenario"), (_CELL, 10**6, "tensors.0.name"), ("%s", 10**7, "8,000,000 values")],
    ids=["cells", "tensors", "too many"],
)
def test_a_file_of_empty_objects_is_refused_in_little_memory(tmp_path, around, count, cause):
    file = tmp_path / "results.json"
    file.write_text('{"format": 1, "environment": {}, "cells": [' + around % ("{}," * count + "{}") + "]}")
    done = subprocess.run(
        [sys.executable, "-m", "gradgauge", "compare", file, file],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (500 << 20,) * 2),
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def rows(backend, verdict, speedup, interval):
    who = {"scenario": "s", "backend": backend}
    return [
        Cell(**who, probe="first_order", verdict=verdict),
        Timing(**who, seconds=1, speedup=speedup, speedup_interval=interval, compile_seconds=0),
    ]


@pytest.mark.parametrize(
    ("verdict", "interval", "winner"),
    [(Verdict.OK, (1.5, 2.5), "fast"), (Verdict.OK, (0.9, 2.5), "eager")]
    + [(verdict, (1.5, 2.5), "eager") for verdict in Verdict if verdict is not Verdict.OK],
)
def test_only_a_right_and_surely_faster_backend_wins(verdict, interval, winner):
    results = Results({}).with_rows(
        rows("eager", Verdict.OK, 1.0, (0.9, 1.1)) + rows("fast", verdict, 2.0, interval)
    )
    assert [timing.backend for timing in results.fastest_right()] == [winner]


def test_merged_rows_replace_their_namesakes_and_keep_their_environment():
    first, second = (rows(backend, Verdict.OK, 1, (1, 1))[0] for backend in "ab")
    merged = Results({"torch": "1"}, (first, second)).merged(
        Results({"torch": "2"}, (replace(second, verdict=Verdict.WRONG),))
    )
    assert [(cell.verdict, merged.environment_of(cell)["torch"]) for cell in merged.cells] == [
        ("ok", "1"),
        ("wrong", "2"),
    ]


def test_rows_under_releases_are_compared_with_their_own_or_with_the_only_other():
    def under(release, verdict):
        cell = Cell(scenario="s", backend="b", probe="p", verdict=Verdict(verdict), params={"torch": release})
        return Results({"torch": f"{release}+cpu"}, (cell,))

    old, new = under("2.8.0", "ok"), under("2.16.0", "wrong")
    assert len(old.merged(new).cells) == 2
    assert compare(old, new).regressions == 1
    both = compare(old.merged(new), new)
    assert (both.cells, both.regressions, [row.release for row in both.only_old]) == (1, 0, ["2.8.0"])
