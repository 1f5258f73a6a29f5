import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import tiny_index
from gradgauge.errors import UsageError
from gradgauge.runner.releases import parse_releases, provide, provide_recorded


@pytest.fixture
def index(tmp_path):
    yield from tiny_index.in_use(tmp_path)


@pytest.fixture
def site(index, tmp_path, monkeypatch):
    """The user's own packages, whose torch is 3.1.0."""
    for version in ("3.0.0", "3.1.0", "3.2.0", "3.2.1"):
        index.add("torch", version)
    index.install(folder := tmp_path / "mine" / "site-packages", "torch==3.1.0")
    monkeypatch.syspath_prepend(folder)
    return folder


def environment(release):
    (found,) = provide(parse_releases(release)).values()
    return found


def versions(found, *modules):
    """None for a module that is not there."""
    program = "[__import__('importlib.util').util.find_spec(m) and __import__(m).__version__ for m in {}]"
    return found.call(partial(eval, program.format(modules)))


def test_a_series_means_its_newest_version_and_the_download_is_announced_once(site, index, capsys):
    assert versions(environment("3.2"), "torch") == ["3.2.1"]
    assert "download what its cache lacks of torch 3.2.1" in capsys.readouterr().err
    assert environment("3.2") == environment("3.2.1")
    assert "download" not in capsys.readouterr().err
    assert versions(environment("3.2.0"), "torch") == ["3.2.0"]
    assert (index.cache / "releases").stat().st_mode & 0o077 == 0


def test_the_running_environment_serves_until_its_series_has_a_later_version(site, index):
    assert environment("3.1").python is None
    index.add("torch", "3.1.1")
    assert (environment("3.1").torch, environment("3.1.0").python) == ("3.1.1", None)


def test_private_local_and_editable_packages_come_along(site, index, tmp_path):
    private, local = index.add("private", "1.0"), index.add("local", "2.0")
    editable = index.add("edited", "3.0", files={"edited.pth": str(tmp_path / "source")})
    index.install(site, "private", local, editable)
    for wheel in (private, local, editable):
        wheel.unlink()
    (tmp_path / "source").mkdir()
    found = environment("3.2")
    (tmp_path / "source/edited.py").write_text("__version__ = 'just edited'")
    assert versions(found, "private", "local", "edited") == ["1.0", "2.0", "just edited"]


def test_a_package_that_is_tied_to_torch_follows_it_either_way(site, index):
    for version, torch in (("0.0", "3.0.0"), ("0.1", "3.1.0"), ("0.2", "3.2.1")):
        index.add("vision", version, f"torch=={torch}")
        index.add("on_vision", version, f"vision=={version}")
    for version in ("3.0.0", "3.1.0"):
        index.add("torchaudio", version)  # as the real one, it does not name its torch
    index.install(site, "vision==0.1", "on_vision==0.1", "torchaudio==3.1.0")
    assert versions(environment("3.2"), "vision", "on_vision") == ["0.2", "0.2"]
    assert versions(environment("3.0"), "vision", "on_vision", "torchaudio") == ["0.0", "0.0", "3.0.0"]


def test_a_package_that_cannot_follow_is_named_and_never_swapped_for_a_namesake(site, index, capsys):
    index.add("capped", "2.0", "torch<3.2")
    index.add("capped", "1.0", "torch")
    index.add("engine", "1.0", "torch==3.1.0", files={"engine/__init__.py": "", "engine/lib.so": ""})
    index.add("engine", "9.0")  # a placeholder
    private = index.add("private", "1.0", "torch==3.1.0")
    index.install(site, "capped==2.0", "engine==1.0", "private")
    private.unlink()
    index.add("private", "6.6", "torch")
    assert versions(environment("3.2"), "capped", "engine", "private") == ["2.0", None, "1.0"]
    said = capsys.readouterr().err
    assert "engine was found that fits torch 3.2.1, so it is left out" in said
    assert "capped was found that fits torch 3.2.1, so your 2.0 is used" in said


def test_a_release_that_does_not_exist_is_refused(site):
    with pytest.raises(UsageError, match=r"There is no torch 9\.9"):
        environment("9.9")


def test_without_a_network_only_what_was_built_is_at_hand(site, index, monkeypatch):
    built = environment("3.2")
    index.go_offline(monkeypatch)
    assert (environment("3.2"), environment("3.1").python) == (built, None)
    with pytest.raises(UsageError, match="cannot be reached"):
        environment("3.0")


def test_runs_at_once_share_one_build(site, index):
    with ThreadPoolExecutor(3) as pool:
        (found,) = set(pool.map(environment, ["3.2"] * 3))
    assert versions(found, "torch") == ["3.2.1"]
    assert len(list(index.cache.glob("releases/[!.]*"))) == 2


def test_a_build_that_was_killed_is_made_anew(site, index):
    program = (
        f"import os, sys; sys.path.insert(0, {str(site)!r}); from gradgauge.runner import releases as r\n"
        "r.index.install = lambda versions, folder: (folder.mkdir(parents=True), os.kill(os.getpid(), 9))\n"
        "r.provide(r.parse_releases('3.2'))"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert versions(environment("3.2"), "torch") == ["3.2.1"]
    assert list(index.cache.glob("releases/*draft*")) == []


def test_a_call_ends_with_its_caller(site, tmp_path):
    started = tmp_path / "pid"
    wait = f"import os, time; os.symlink(str(os.getpid()), {str(started)!r}); time.sleep(600)"
    program = (
        f"import functools, sys; sys.path.insert(0, {str(site)!r})\n"
        "from gradgauge.runner import releases as r\n"
        "(found,) = r.provide(r.parse_releases('3.2')).values()\n"
        f"found.call(functools.partial(exec, {wait!r}))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as caller:
        while not started.is_symlink() and caller.poll() is None:
            time.sleep(0.02)
        callee = psutil.Process(int(started.readlink().name))
        caller.kill()
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if callee.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(callee.pid)
            time.sleep(0.02)


def test_recorded_versions_are_installed_but_no_local_package_and_no_option(site, index):
    for name, version in (("library", "1.0"), ("library", "2.0"), ("lost", "2.0"), ("mine", "1.0")):
        index.add(name, version)
    index.install(site, "library==2.0")
    listed = {"torch": "3.0.0+cpu", "library": "1.0", "lost": "1.0", "mine": "1.0", "-e": ".", "x": "1\nmine"}
    (found,) = provide_recorded([{"packages": listed, "local_packages": ["mine"]}])
    assert versions(found, "torch", "library", "lost", "mine") == ["3.0.0", "1.0", None, None]
