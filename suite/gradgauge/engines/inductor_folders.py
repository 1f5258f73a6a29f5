"""Inductor loads any library in its cache that has the right name, so only this user may write there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from gradgauge.base import compat
from gradgauge.base.util.files import is_private, private_folder

_WITHOUT_HEADERS = {"cpp_cache_precompile_headers": False, "aot_inductor.precompile_headers": False}


@contextmanager
def private_caches() -> Iterator[None]:
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folders = {"TORCHINDUCTOR_CACHE_DIR": compat.compiler_cache()}
    if triton := os.environ.get("TRITON_CACHE_DIR"):
        folders["TRITON_CACHE_DIR"] = Path(triton)
    moved = {name: str(private_folder(folder)) for name, folder in folders.items() if not is_private(folder)}
    headers = Path(default_cache_dir(), "precompiled_headers")  # no variable moves these
    with (
        patch.dict(os.environ, moved) if moved else nullcontext(),
        config.patch({} if is_private(headers) else _WITHOUT_HEADERS),
    ):
        yield
