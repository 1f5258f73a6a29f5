"""Keeping asv's results on a git branch. The working tree's checkout and its index stay as they are."""

import os
import subprocess
import tempfile
from pathlib import Path

from gradgauge.errors import UsageError

_MARK = "benchmarks.json"


def _git(*words: str, may_fail: bool = False, variables: dict[str, str] | None = None) -> bytes:
    done = subprocess.run(["git", *words], capture_output=True, env={**os.environ, **(variables or {})})
    if done.returncode and not may_fail:
        raise UsageError(f"git {words[0]} failed: {' '.join(os.fsdecode(done.stderr).split())}")
    return b"" if done.returncode else done.stdout


def _text(*words: str, may_fail: bool = False) -> str:
    return os.fsdecode(_git(*words, may_fail=may_fail)).strip()


def _tip(branch: str) -> str:
    """The local branch's or origin's, whichever is ahead. Empty if there is neither."""
    _git("check-ref-format", "--branch", branch)
    local, remote = (
        _text("rev-parse", "--verify", "--quiet", f"refs/{kind}/{branch}", may_fail=True)
        for kind in ("heads", "remotes/origin")
    )
    is_behind = local and remote and _text("merge-base", local, remote, may_fail=True) == local
    return remote if is_behind or not local else local


def _files(commit: str) -> list[str]:
    listed = _text("ls-tree", "--full-tree", "-r", "-z", "--name-only", commit) if commit else ""
    return [name for name in listed.split("\0") if name]


def restore(branch: str, folder: Path) -> None:
    """Add the branch's files that the results folder lacks."""
    tip = _tip(branch)
    if tip and _MARK not in _files(tip):
        raise UsageError(f"The branch {branch} holds something else than asv's results. Name another.")
    for name in _files(tip):
        if ".." not in Path(name).parts and not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(_git("cat-file", "blob", f"{tip}:{name}"))


def keep(branch: str, folder: Path) -> bool:
    """Commit the results folder on top of the branch, from which nothing is removed. Whether it changed."""
    tip = _tip(branch)
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as scratch:
        own = {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_WORK_TREE": str(folder.resolve())}
        _git("read-tree", tip or "--empty", variables=own)
        _git("add", "--force", "--ignore-removal", ":/", variables=own)
        tree = _git("write-tree", variables=own).decode().strip()
    is_new = not tip or tree != _text("rev-parse", f"{tip}^{{tree}}")
    if is_new:
        message = f"Add results measured at {_text('rev-parse', '--short', 'HEAD')}"
        tip = _text("commit-tree", tree, *(["-p", tip] if tip else []), "-m", message)
    _git("branch", "--force", "--no-track", branch, tip)
    return is_new
