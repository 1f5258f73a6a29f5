"""Writing a file whole or not at all, and finding a folder that only this user can write to."""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """In one step, so that a reader never meets half of it. If `durable`, nor does a loss of power.

    As with a plain write, a link is followed, and the file keeps its owner and its permissions.
    """
    if path.exists() and not path.is_file():  # a device or a pipe, which a rename would destroy
        path.write_bytes(content)
        return
    path = Path(os.path.realpath(path))
    old = path.stat() if path.exists() else None
    if old:
        os.close(os.open(path, os.O_WRONLY))  # a rename would pass over a file that is read-only
    draft = path.with_name(f".gradgauge-{uuid.uuid4().hex}")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
            if old:
                _take_access(file.fileno(), old)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _take_access(descriptor: int, old: os.stat_result) -> None:
    with suppress(PermissionError):  # only a member may give a file to a group, and only root to a user
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    for_another_group = 0 if os.fstat(descriptor).st_gid == old.st_gid else stat.S_IRWXG
    with suppress(PermissionError):  # a file system without permissions
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & ~for_another_group)


def is_private(folder: Path) -> bool:
    """Whether no other user can put a file into it, or swap a folder or a link on the way to it."""
    real = folder.resolve()
    for each in {real, *real.parents, folder.absolute(), *folder.absolute().parents}:
        if not os.path.lexists(each):
            continue
        facts = each.lstat()
        # In a sticky folder, such as /tmp, others may add entries but cannot replace ours.
        is_safe_above = each != real and (facts.st_mode & stat.S_ISVTX or stat.S_ISLNK(facts.st_mode))
        if facts.st_uid not in (0, os.getuid()) or (_others_write(facts) and not is_safe_above):
            return False
    return True


def _others_write(facts: os.stat_result) -> bool:
    import grp
    import pwd

    if facts.st_mode & stat.S_IWGRP:  # many systems give each user a group of their own, and a umask of 002
        try:
            group, user = grp.getgrgid(facts.st_gid), pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            return True
        if {group.gr_name, *group.gr_mem} != {user} or os.getuid() == 0:
            return True
    return bool(facts.st_mode & stat.S_IWOTH)


def private_folder(wanted: Path) -> Path:
    """A cache folder from which code may be loaded: this one, or a substitute if others can write to it."""
    name = hashlib.sha256(os.fsencode(wanted.absolute())).hexdigest()[:16]
    for folder in (wanted, Path(tempfile.gettempdir(), f"gradgauge-cache-{os.getuid()}", name)):
        with suppress(OSError):
            for missing in reversed([each for each in (folder, *folder.parents) if not each.exists()]):
                missing.mkdir(mode=0o700, exist_ok=True)
            if folder.is_dir() and is_private(folder):
                return folder
    return _throwaway_folder(name)


@cache
def _throwaway_folder(name: str) -> Path:
    folder, owner = tempfile.mkdtemp(prefix=f"gradgauge-{name}-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)


def without_folders(content: bytes, folders: Iterable[str]) -> bytes:
    """Each of these paths is overwritten in place, so that the offsets of a binary file still hold."""
    for folder in sorted(map(os.fsencode, folders), key=len, reverse=True):
        content = content.replace(folder + b"/", b"_" * len(folder) + b"/")
    return content
