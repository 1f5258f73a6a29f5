"""The folders of an environment, in the user's cache.

What uv installs lies in a folder of its own, which all projects share. An environment is a small virtual
environment on top, with links to the user's other packages. Those therefore keep their very versions, and
none is built again, be it editable, local or from a private index.
"""

import hashlib
import json
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from gradgauge.base.util.files import private_folder
from gradgauge.runner.releases import index
from gradgauge.runner.releases.environment import Environment
from gradgauge.runner.releases.planning import Packages, Plan

_SITE = "site-packages"  # by this name, gradgauge and torch tell a library's code from the user's


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gradgauge")
    root = Path(os.environ.get("GRADGAUGE_CACHE_DIR") or shared).expanduser().absolute()
    return private_folder(root / "releases")


def digest(*facts: object) -> str:
    python = sys.version, os.path.realpath(sys.executable), sysconfig.get_platform()
    return hashlib.sha256(json.dumps([python, facts], sort_keys=True, default=str).encode()).hexdigest()[:12]


def _built(folder: Path, fill: Callable[[Path], None]) -> None:
    """The folder gets its name only once it is whole, and one process fills it while any others wait."""
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if folder.is_dir():
            return
        prefix = f".{folder.name}.draft-"
        for abandoned in folder.parent.glob(f"{prefix}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder.parent) as scratch:
            fill(draft := Path(scratch, "draft"))
            draft.rename(folder)


@dataclass(frozen=True)
class Build:
    plan: Plan
    own: Packages

    @property
    def is_running_environment(self) -> bool:
        return not (self.plan.installs or self.plan.hides)

    @cached_property
    def packages(self) -> Path:
        return cache_folder() / f"packages-{self.plan.torch}-{digest(self.plan.installs)}"

    @property
    def must_install(self) -> bool:
        return bool(self.plan.installs) and not self.packages.is_dir()

    @cached_property
    def _links(self) -> dict[str, list[str]]:
        """Each of the user's site-packages folders, with the names in it that stay visible."""
        gone = {*self.plan.installs, *self.plan.hides}
        holders = {str(each.info.parent) for each in self.own.values() if each.info.suffix == ".dist-info"}
        links = {}
        for site in map(os.path.abspath, sys.path):
            if site in holders or (site.endswith("-packages") and os.path.isdir(site)):
                here = [each for each in self.own.values() if str(each.info.parent) == site]
                kept = {entry for each in here if each.name not in gone for entry in each.entries}
                hidden = {entry for each in here if each.name in gone for entry in each.entries} - kept
                links[site] = sorted(set(os.listdir(site)) - hidden - {"__pycache__"})
        return links

    def environment(self) -> Environment:
        if self.is_running_environment:
            return Environment(self.plan.torch)
        if self.plan.installs:
            _built(self.packages, lambda draft: index.install(self.plan.installs, draft / _SITE))
        folder = cache_folder() / f"torch-{self.plan.torch}-{digest(self.packages, self._links)}"
        _built(folder, lambda draft: self._link(draft, folder))
        return Environment(self.plan.torch, folder / "bin" / "python", tuple(self._links))

    def _link(self, draft: Path, final: Path) -> None:
        index.uv("venv", "--no-project", "--relocatable", str(draft))
        sites = [str(self.packages / _SITE)] if self.plan.installs else []
        for number, (site, names) in enumerate(self._links.items()):
            links = Path("linked", str(number), _SITE)
            (draft / links).mkdir(parents=True)
            for name in names:
                (draft / links / name).symlink_to(Path(site, name))
            sites.append(str(final / links))
        # All go on the path before any .pth file runs. Such a file may bring back a folder that is replaced.
        (next(draft.glob(f"lib/*/{_SITE}")) / "gradgauge.pth").write_text(
            f"import site, sys; sys.path += {sites!a}; list(map(site.addsitedir, {sites!a})); "
            f"sys.path[:] = [each for each in sys.path if each not in {list(self._links)!a}]\n"
        )
