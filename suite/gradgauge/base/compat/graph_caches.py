"""The graphs that AOTAutograd and Inductor keep on disk. The user's own are only ever read."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from gradgauge.base.compat.inductor import compiler_cache
from gradgauge.base.compat.names import is_present, private

_CACHES = {
    "aotautograd": "torch._functorch._aot_autograd.autograd_cache.AOTAutogradCache",
    "fxgraph": "torch._inductor.codecache.FxGraphCache",
}
# Both are part of a graph's key. A worker changes them after this import, and a user's script does not.
_USERS_THREADS, _USERS_TAG = torch.get_num_threads(), os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "")


class NotCached(BaseException):
    """It is no `Exception`, after which torch would compile without its cache."""


def _caches() -> dict[str, Any]:
    return {folder: kind for folder, name in _CACHES.items() if is_present(kind := private(name))}


@contextmanager
def cold_graph_caches(generated: Path | None = None) -> Iterator[None]:
    """Graphs go to an empty folder. Built kernels are found by their source, and stay where they are.

    The first block that is given the folder `generated` leaves there the code that Inductor generated in it.
    Later blocks start with a copy, and add nothing. Each still traces for itself, forward and backward.
    """
    with ExitStack() as stack:
        within = generated.parent if generated else None  # whose owner cleans up after a crash here
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="gradgauge-", dir=within))
        tag = generated.name if generated else uuid.uuid4().hex
        stack.enter_context(torch.compiler.config.patch(cache_key_tag=tag))  # type: ignore[attr-defined]
        for folder, kind in _caches().items():
            own = staticmethod(Path(scratch, folder).__str__)
            stack.enter_context(patch.object(kind, "_get_tmp_dir", own, create=True))
        code = Path(scratch, "fxgraph")
        if generated and generated.exists():
            shutil.copytree(generated, code)
        yield
        if generated and code.exists():
            with suppress(OSError):  # it is there already
                code.rename(generated)


def has_cached_graphs() -> bool:
    return any(compiler_cache().glob("aotautograd/*"))


@contextmanager
def only_users_graphs() -> Iterator[None]:
    """Inside `cold_graph_caches`: each graph is copied from the user's cache, or else raises `NotCached`."""

    def fetching(folder: str, kind: Any) -> Any:
        place_of = kind._get_tmp_dir_for_key

        def fetch(key: str) -> str:
            place = Path(place_of(key))
            if not (users := compiler_cache() / folder / place.relative_to(kind._get_tmp_dir())).is_dir():
                raise NotCached
            return str(shutil.copytree(users, place, dirs_exist_ok=True))

        return staticmethod(fetch)

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.config.patch(cache_key_tag=_USERS_TAG))  # type: ignore[attr-defined]
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(_USERS_THREADS)
        for folder, kind in _caches().items():
            stack.enter_context(patch.object(kind, "_get_tmp_dir_for_key", fetching(folder, kind)))
        yield
