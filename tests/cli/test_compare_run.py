import json
import math
import platform
import random
import subprocess
import sys
from pathlib import Path

import pytest

import gradgauge
from gradgauge.cli import main
from gradgauge.runner.catalog import Catalog
from gradgauge.runner.paired.estimate import FEWEST_PAIRS, MOST_PAIRS, Estimate
from gradgauge.runner.paired.experiment import PairedRun
from gradgauge.runner.paired.versions import resolve_versions
from gradgauge.runner.specs import BackendSpec

CASE = """import torch
import library

def case():
    return library.model, (torch.ones(3, requires_grad=True),)
"""
RIGHT = "def model(x):\n    return x.sin()\n"
SLOW = "import time\n\ndef model(x):\n    time.sleep(0.02)\n    return x.sin()\n"
UNTRACEABLE = (
    "import torch\n\ndef model(x):\n    assert not torch.compiler.is_exporting()\n    return x.sin()\n"
)
COUNTS_PAGE_FAULTS = """import resource

def model(x):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    [bytearray(1 << 23) for _ in range(4)]
    with open("page faults", "a") as file:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, file=file)
    return x.sin()
"""


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True, text=True).stdout


def write(folder, library):
    for name, text in (("cases/model.py", CASE), ("src/library.py", library)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """One commit, whose case imports a library from src/."""
    folder = tmp_path / "my project"
    write(folder, RIGHT)
    monkeypatch.chdir(folder)
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    return folder


def test_a_slowdown_in_the_working_tree_is_found_against_a_revision(repository, capsys, monkeypatch):
    write(repository, SLOW)
    # As an editable install would, this offers the working tree to both versions.
    monkeypatch.setenv("PYTHONPATH", "src")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    flags = ["--backend", "eager", "--timing-seconds", "0.05", "--json"]
    status = main(["compare", "--run", "cases/model.py", "HEAD", ".", *flags])
    found = json.loads(capsys.readouterr().out)
    assert (status, found["slower"]) == (1, True)
    assert 1 < found["interval"][0] <= found["ratio"] <= found["interval"][1]
    assert found["old"]["seconds"] < 0.005 < found["new"]["seconds"]
    assert [(each["old"], each["new"]) for each in found["verdicts"]] == [("ok", "ok")]
    assert git("status", "--porcelain") == " M src/library.py\n"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the limits are glibc's")
def test_a_timed_process_keeps_the_memory_that_its_step_frees(repository, tmp_path):
    write(repository, COUNTS_PAGE_FAULTS)
    version, _ = resolve_versions("cases/model.py", (".", "."), Catalog(), tmp_path / "s")
    run = PairedRun(version, version, BackendSpec.named("eager", {}, Catalog()), "cpu", 60)
    with run._start(version, 60, task="time", core=None) as side:
        side.reply()
    first, *_, last = map(int, (repository / "page faults").read_text().split())
    assert last < first / 10


def test_a_graver_verdict_fails_without_a_timing(repository, tmp_path, capsys, monkeypatch):
    write(tmp_path / "other", UNTRACEABLE)
    monkeypatch.setenv("PYTHONPATH", "src")
    versions = [sys.executable, str(tmp_path / "other")]
    assert main(["compare", "--run", "cases/model.py", *versions, "--backend", "export"]) == 1
    printed = " ".join(capsys.readouterr().out.split())
    assert "first_order: ok -> error" in printed
    assert "Not timed in" in printed


@pytest.mark.parametrize("file", ["model.py", "model.py:case", "{here}/model.py", "../cases/model.py"])
def test_each_revision_reads_its_own_file_however_it_is_named(repository, tmp_path, monkeypatch, file):
    (repository / "cases/model.py").write_text("# second")
    git("commit", "-am", "second")
    monkeypatch.chdir(repository / "cases")
    versions = resolve_versions(file.format(here=Path.cwd()), ("HEAD~1", "HEAD"), Catalog(), tmp_path / "s")
    assert [version.source.path.read_text() for version in versions] == [CASE, "# second"]


def test_a_checkout_of_gradgauge_runs_its_own_gradgauge(tmp_path):
    package = tmp_path / "checkout/suite/gradgauge"
    (package / "runner/paired").mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = 'of the checkout'")
    (package / "runner/paired/side.py").touch()
    version, _ = resolve_versions("forces", (str(package.parents[1]),) * 2, Catalog(), tmp_path / "s")
    program = [version.python, "-c", "import gradgauge; print(gradgauge.__version__, end='')"]
    printed = subprocess.run(program, cwd=version.home, capture_output=True, text=True).stdout
    assert printed == "of the checkout" != gradgauge.__version__


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--run cases/model.py HEAD~5 .", "'HEAD~5' is no folder, no executable, and no revision"),
        ("--run cases/absent.py HEAD .", "HEAD does not hold cases/absent.py"),
        ("--run forces HEAD .", "HEAD does not hold forces"),
        ("--run cases/model.py false .", "The process for false ended"),
        ("--run cases/model.py HEAD . --backend inducter", "inductor"),
        ("--run cases/model.py HEAD . --seconds 5", "--threshold"),
        ("old.json new.json --backend eager", "--backend needs --run"),
    ],
)
def test_a_wrong_call_exits_2_with_its_cause(repository, capsys, words, complaint):
    assert main(["compare", *words.split()]) == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(("true_ratio", "least", "most"), [(1.0, 0, 10), (1.03, 180, 200)])
def test_pairs_that_scatter_by_half_as_much_show_three_percent_and_rarely_a_false_alarm(
    true_ratio, least, most
):
    chance = random.Random(0)

    def is_reported():
        ratios = [chance.lognormvariate(math.log(true_ratio), 0.015) for _ in range(MOST_PAIRS)]
        estimates = [Estimate.of(ratios[:count]) for count in range(FEWEST_PAIRS, MOST_PAIRS + 1)]
        return next((each for each in estimates if each.is_settled(0.015)), estimates[-1]).is_slower(0.015)

    assert least <= sum(is_reported() for _ in range(200)) <= most
