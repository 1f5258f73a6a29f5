"""No command deletes or replaces a file that gradgauge did not write."""

import os

import pytest

from commands import write_case
from gradgauge.cli import main
from gradgauge.runner.isolation import Isolation

MLP = "def case():\n    return torch.nn.Linear(2, 2), (torch.ones(3, 2),)\n"
CELL = ["--backend", "eager", "--probe", "first_order"]
TAKEN = (
    "figures/scaling.png figures/memory.svg figures/errors.svg report.md index.html compiler.log junit.xml"
)


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_case(tmp_path, MLP)
    return lambda: main(["check", "model.py", *CELL, "--no-timing", "--output", "."])


def test_a_report_is_written_beside_the_users_files_of_the_same_names(check, tmp_path, capsys):
    (tmp_path / "figures").mkdir()
    for name in TAKEN.split():
        (tmp_path / name).write_text("mine")
    assert check() == 0
    first = set(tmp_path.rglob("*"))
    assert check() == 0
    assert set(tmp_path.rglob("*")) == first
    assert [(tmp_path / name).read_text() for name in TAKEN.split()] == ["mine"] * 7
    assert "Dashboard: index-gradgauge.html" in capsys.readouterr().out
    assert "first_order" in (tmp_path / "report-gradgauge.md").read_text()


@pytest.mark.parametrize("has_list", [True, False])
def test_a_report_replaces_the_last_one_but_not_a_file_that_was_edited_since(check, tmp_path, has_list):
    assert check() == 0
    if not has_list:
        (tmp_path / ".gradgauge-files").unlink()
    (edited := tmp_path / "report.md").write_text("my notes")
    os.utime(edited, (0, edited.stat().st_mtime + 60))
    assert check() == 0
    assert edited.read_text() == "my notes"
    assert [path.name for path in tmp_path.rglob("*-gradgauge*")] == ["report-gradgauge.md"]


def test_repro_refuses_to_replace_a_script_of_the_users(check, tmp_path, capsys):
    (tmp_path / "train.py").write_text("mine")
    assert main(["repro", "model.py", *CELL, "--output", "train.py"]) == 2
    assert "gradgauge did not write it" in capsys.readouterr().err
    assert (tmp_path / "train.py").read_text() == "mine"


def test_a_hunt_starts_again_after_an_empty_bookmark(tmp_path, capsys):
    (bookmark := tmp_path / ".next-joint_eager-0").touch()
    words = ["hunt", "--backend", "joint_eager", "--probe", "first_order", "--programs", "1"]
    assert main([*words, "--output", str(tmp_path)]) in (0, 1)
    assert "is damaged" in capsys.readouterr().out and bookmark.read_text() == "1"


def test_a_worker_does_not_use_a_compile_cache_that_others_can_write_to(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    used = Isolation(60).run("cache", lambda: os.environ["TORCHINDUCTOR_CACHE_DIR"]).value
    assert used != str(tmp_path) and os.stat(used).st_mode & 0o077 == 0


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_partition_replaces_its_own_picture_and_no_other(check, tmp_path, suffix):
    words = ["partition", "model.py", "--engine", "onnxruntime", "--plot", f"map{suffix}"]
    assert [main(words), main(words)] == [0, 0]
    (picture := tmp_path / f"map{suffix}").write_text("mine")
    assert main(words) == 2 and picture.read_text() == "mine"
