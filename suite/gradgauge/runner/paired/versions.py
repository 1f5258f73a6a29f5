"""What OLD and NEW name: a folder, a Python executable or a git revision."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gradgauge
from gradgauge.errors import UsageError
from gradgauge.runner.catalog import BUILT_IN, Catalog
from gradgauge.runner.catalog.sources import FileSource, ScenarioSource, resolve_source

SIDE = "gradgauge.runner.paired.side"
_OUR_PACKAGE = Path(gradgauge.__file__).parent


@dataclass(frozen=True)
class Version:
    """One side of a comparison.

    Attributes:
        folder: Stands for the current folder.
        import_path: Goes before the installed packages.
        home: The folder in which its processes start. If that holds a `gradgauge`, they import it.
    """

    name: str
    python: str
    source: FileSource | ScenarioSource
    folder: Path
    import_path: tuple[Path, ...]
    home: Path
    note: str | None = None


def resolve_versions(file: str, names: tuple[str, str], catalog: Catalog, scratch: Path) -> list[Version]:
    folders = [path.resolve() for name in names if (path := Path(name).expanduser()).is_dir()]
    file = _relative(file, [*sorted(folders, key=lambda folder: -len(folder.parts)), Path.cwd()])
    places = scratch / "old", scratch / "new"
    return [_version(name, file, catalog, place) for name, place in zip(names, places, strict=True)]


def _relative(file: str, folders: list[Path]) -> str:
    """An absolute path would have both versions read one file."""
    path = Path(file).expanduser()
    if path.is_absolute():
        path = path.parent.resolve() / path.name
        for folder in folders:
            if path.is_relative_to(folder):
                return str(path.relative_to(folder))
    return str(path)


def _version(name: str, file: str, catalog: Catalog, scratch: Path) -> Version:
    home = scratch / "home"
    home.mkdir(parents=True)
    path = Path(name).expanduser()
    if name and path.is_dir():
        root = folder = path.resolve()
    elif _git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}") is not None:
        root = _check_out(name, scratch)
        prefix = _git("rev-parse", "--show-prefix") or ""
        folder = root / prefix
        folder.mkdir(parents=True, exist_ok=True)
        top = Path.cwd().joinpath(*[".."] * len(Path(prefix).parts)).resolve()
        if Path(file).is_absolute() and Path(file).is_relative_to(top):
            file = str(root / Path(file).relative_to(top))
    elif python := shutil.which(path):
        return _interpreter(name, os.path.abspath(python), resolve_source(file, catalog), home)
    else:
        raise UsageError(
            f"{name!r} is no folder, no executable, and no revision of a git repository around the current "
            "folder. Check its spelling; a shallow clone may need `git fetch` first."
        )
    package = _own_gradgauge(name, root)
    _link(package or _OUR_PACKAGE, root / "configs" if package else BUILT_IN, home)
    if (folder / file).is_file() or (folder / file.rpartition(":")[0]).is_file():
        source = resolve_source(str(folder / file), catalog)
    elif not package or isinstance(source := resolve_source(file, catalog), FileSource):
        raise UsageError(
            f"{name} does not hold {file}. Give the path of a case file that both versions have."
        )
    return Version(name, sys.executable, source, folder, (folder, root, root / "src"), home)


def _interpreter(name: str, python: str, source: FileSource | ScenarioSource, home: Path) -> Version:
    try:
        asked = subprocess.run(
            [python, "-c", f"import {SIDE}"], cwd=home, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise UsageError(f"Cannot run {name}: {error.strerror}. Give a Python executable.") from None
    note = None
    if asked.returncode:
        _link(_OUR_PACKAGE, BUILT_IN, home)
        note = f"{name} has no gradgauge that knows `compare --run`, so it ran this command's gradgauge."
    return Version(name, python, source, Path.cwd(), (), home, note)


def _git(*words: str, **variables: str) -> str | None:
    """None if it fails."""
    try:
        done = subprocess.run(["git", *words], capture_output=True, env={**os.environ, **variables})
    except FileNotFoundError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")


def _check_out(revision: str, scratch: Path) -> Path:
    """Through an index of its own, so that the user's repository and working tree stay as they are."""
    root, index = scratch / "tree", str(scratch / "index")
    top = _git("rev-parse", "--show-toplevel") or "."
    for words in (("read-tree", revision), ("checkout-index", "--all", f"--prefix={root}/")):
        if _git("-C", top, *words, GIT_INDEX_FILE=index) is None:
            raise UsageError(f"git cannot check out {revision}. Check it out yourself, and give that folder.")
    return root


def _own_gradgauge(name: str, root: Path) -> Path | None:
    """In gradgauge's own repository, gradgauge is part of what is compared."""
    package = root / "suite" / "gradgauge"
    if not (package / "__init__.py").is_file():
        return None
    if not package.joinpath(*SIDE.split(".")[1:]).with_suffix(".py").is_file():
        raise UsageError(
            f"The gradgauge in {name} is older than `compare --run`. Run each version, and compare their "
            "results files."
        )
    return package


def _link(package: Path, configs: Path, home: Path) -> None:
    """Make the package importable from `home`, without its neighbours, which may include another torch."""
    linked = home / "gradgauge"
    linked.mkdir()
    for name, target in {"configs": configs, **{each.name: each for each in package.iterdir()}}.items():
        (linked / name).symlink_to(target)
