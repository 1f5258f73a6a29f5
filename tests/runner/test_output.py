"""A large results file grows through its journal, and loses no row."""

import json
import random
from dataclasses import replace

import pytest

from gradgauge import load_results
from gradgauge.cli import main
from gradgauge.errors import UsageError
from gradgauge.results import Cell, Results, Timing, Verdict, dumps
from gradgauge.runner.output import OutputFolder

MACHINE = {"torch": "2.13.0", "device": "cpu"}


def cell(scenario, **fields):
    return Cell(scenario=str(scenario), backend="eager", probe="switch", verdict=Verdict.OK, **fields)


def one(scenario):
    return Results(MACHINE, (cell(scenario),))


def names(output):
    return [each.scenario for each in load_results(output.folder).cells]


@pytest.fixture
def large(tmp_path):
    output = OutputFolder(tmp_path)
    output.add(Results(MACHINE, (cell("large", detail="x" * 2**18),)))
    return output


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "results.json.journal"


def test_a_cell_is_stored_without_reading_or_writing_the_others(large):
    whole = large.file.read_bytes()
    large.file.write_bytes(unreadable := b"?" * len(whole))
    large.add(one("new"))
    assert large.file.read_bytes() == unreadable
    large.file.write_bytes(whole)
    assert names(large) == ["large", "new"]


@pytest.mark.parametrize("seed", range(3))
def test_the_journal_gives_what_merging_every_row_would(large, journal, seed):
    chance, wanted = random.Random(seed), large.stored()
    with large:
        for step in range(30):
            row = cell(chance.randrange(8), detail=f"{step} \n \u2028 \ud800")
            if chance.random() < 0.3:
                figures = {"seconds": step, "speedup": 1.0, "speedup_interval": (1.0, 1.0)}
                row = Timing(scenario=row.scenario, backend="eager", compile_seconds=0.0, **figures)
            found = Results(chance.choice([MACHINE, {"torch": "2.8.0"}])).with_rows([row])
            large.add(found)
            wanted = wanted.merged(found)
        assert large.stored() == wanted
    assert json.loads(large.file.read_bytes()) == json.loads(dumps(wanted))
    assert not journal.exists()


def test_a_writer_that_dies_at_any_byte_costs_only_its_own_row(large, journal):
    large.add(one("finished"))
    finished = journal.stat().st_size
    large.add(one("torn"))
    written = journal.read_bytes()
    for length in (finished + 1, finished + 50, len(written) - 1):
        journal.write_bytes(written[:length])
        assert names(large) == ["large", "finished"]
        large.add(one("next"))
        assert names(large) == ["large", "finished", "next"]


def test_a_damaged_journal_is_named_and_left_alone(large, journal):
    large.add(one("a"))
    journal.write_bytes(damaged := journal.read_bytes() + b"{]\n")
    with pytest.raises(UsageError, match=r"Line 2 of .*journal is cut short"), large:
        pass
    assert journal.read_bytes() == damaged


def test_deleting_the_file_starts_afresh(large):
    large.add(one("stale"))
    large.file.unlink()
    large.add(one("new"))
    assert names(large) == ["new"]


def test_arranging_keeps_the_journals_rows(large):
    for name in "ba":
        large.add(one(name))
    large.arrange_like(replace(one("a"), cells=(cell("a"), cell("b"))))
    assert names(large) == ["large", "a", "b"]


@pytest.mark.parametrize("spoil", [lambda lock: lock.mkdir(), lambda lock: lock.symlink_to(lock)])
def test_a_lock_that_cannot_be_opened_is_refused_before_any_cell_runs(tmp_path, capsys, spoil):
    spoil(tmp_path / ".lock")
    assert main(["check", "forces", "--output", str(tmp_path)]) == 2
    assert f"Cannot open the lock {tmp_path / '.lock'}" in capsys.readouterr().err


def test_a_sweeps_claim_that_cannot_be_opened_is_refused(tmp_path):
    (tmp_path / ".claims").touch()
    with pytest.raises(UsageError, match=r"remove .*\.claims;"), OutputFolder(tmp_path).claim("job"):
        pass
