import shlex

import pytest

from gradgauge import load_results
from gradgauge.cli import main
from tiny_configs import write_configs


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = write_configs(tmp_path / "my configs")
    return lambda typed: main(["run", "--config-dir", str(configs), "timing=false", *typed.split()])


def verdicts(folder):
    return {cell.backend: cell.verdict for cell in load_results(folder).cells}


def test_a_run_writes_results_and_page_and_outlives_a_crash(run, tmp_path):
    assert run("scenario=tiny backend=dying,doubling,unchanged output=out") == 1
    assert verdicts("out") == {"dying": "crash", "doubling": "wrong", "unchanged": "ok"}
    assert (tmp_path / "out" / "index.html").exists()


def test_a_cells_command_repeats_it(run):
    run("scenario=tiny backend=doubling size=large seed=4 output=out")
    (first,) = load_results("out").cells
    assert main([*shlex.split(first.command)[1:], "timing=false", "output=again"]) == 1
    (again,) = load_results("again").cells
    assert (again.key, again.detail) == (first.key, first.detail)


def test_a_verdict_that_departs_from_the_record_exits_1(run, tmp_path, capsys):
    typed = "scenario=tiny backend=unchanged expected=record.yaml"
    assert run(typed) == 2
    assert run(f"{typed} record=true") == 0
    assert run(typed) == 0
    (tmp_path / "my configs/backend/unchanged.yaml").write_text("_target_: tiny_module.doubling\n")
    capsys.readouterr()
    assert run(typed) == 1
    assert "tiny, unchanged, first_order: wrong, where the record has ok" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "remedy"),
    [
        ("scenario=tinny", "Did you mean 'tiny'"),
        ("sede=1", "Did you mean 'seed'"),
        ("tiny", "KEY=VALUE"),
        ("seed=0,1", "--multirun"),
        ("-m scenario=tiny size=small,huge", "Unknown size 'huge'"),
    ],
)
def test_a_wrong_call_exits_2_and_makes_no_folder(run, tmp_path, capsys, typed, remedy):
    assert run(typed) == 2
    assert remedy in capsys.readouterr().err
    assert not (tmp_path / "outputs").exists()


def test_a_silent_fault_fails_the_run_until_a_record_expects_it(run, tmp_path, capsys):
    (record := tmp_path / "record.yaml").write_text("# Signed off.\nother:\n  eager: {switch: ok}  # keep\n")
    typed = "scenario=tiny backend=doubling seed=4 expected=record.yaml"
    assert run(typed) == 1
    assert "which no record expects" in " ".join(capsys.readouterr().out.split())
    assert run(f"{typed} record=true") == 0
    assert run(typed) == 0
    assert run(typed.replace("seed=4", "seed=5")) == 1
    assert "# Signed off." in record.read_text() and "# keep" in record.read_text()
