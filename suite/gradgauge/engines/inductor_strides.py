"""Inductor finds a loop's stride with `sympy.simplify`, which is a third of its time on symbolic sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import sympy


@contextmanager
def quick_strides() -> Iterator[None]:
    from torch._inductor.codegen import cpp

    with patch.object(cpp, "stride_at_vec_range", partial(_stride, cpp.stride_at_vec_range)):
        yield


@lru_cache(4096)
def _stride(otherwise: Callable[..., Any], index: Any, loop: sympy.Symbol, *vector_length: int) -> Any:
    if isinstance(index, sympy.Expr) and index.is_polynomial():
        slope = index.expand().diff(loop)
        if not slope.has(loop):
            return slope
    return otherwise(index, loop, *vector_length)
