"""Values as Python source."""

import base64
import math
import textwrap
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat

MOST_WRITTEN_OUT = 256
_WIDTH = 100


class Unwritable(Exception):
    """A value has no form as source."""


def literal(value: Any, other: Callable[[Any], str]) -> str:
    """Constants and plain containers. `other` writes whatever else they hold."""

    def inner(part: Any) -> str:
        return literal(part, other)

    kind = type(value)
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if kind is complex:
        return f"complex({inner(value.real)}, {inner(value.imag)})"
    if value is None or kind in (
        bool,
        int,
        float,
        str,
        bytes,
        torch.dtype,
        torch.layout,
        torch.memory_format,
    ):
        return repr(value)
    if value is ...:
        return "..."
    if kind is torch.device:
        return f'torch.device("{value}")'
    if kind is slice:
        return f"slice({inner(value.start)}, {inner(value.stop)}, {inner(value.step)})"
    if kind in (tuple, torch.Size):
        return as_tuple([*map(inner, value)])
    if kind is list:
        return f"[{', '.join(map(inner, value))}]"
    if kind is dict:
        return "{" + ", ".join(f"{inner(key)}: {inner(item)}" for key, item in value.items()) + "}"
    return other(value)


def refuse(value: Any) -> str:
    raise Unwritable(f"a {type(value).__name__} cannot be written as source")


def as_tuple(parts: list[str]) -> str:
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def tensor_literal(data: Tensor, device: str = "cpu", default: torch.dtype = torch.float32) -> str:
    """The same values, dtype and strides. Continuation lines are indented for a function's body."""
    if data.is_nested or data.is_quantized or data.layout not in (torch.strided, torch.sparse_coo):
        raise Unwritable("nested, quantised and compressed sparse tensors cannot be written as source")
    if data.is_sparse:
        return f"{tensor_literal(data.to_dense(), device, default)}.to_sparse({data.sparse_dim()})"
    if data.is_conj():
        return f"{tensor_literal(data.conj(), device, default)}.conj()"
    if data.is_neg():
        return f"torch._neg_view({tensor_literal(compat.negative_view(data), device, default)}).detach()"
    if (offset := int(data.storage_offset()) if data.numel() else 0) or not data.is_contiguous():
        span = (
            offset + 1 + sum((size - 1) * step for size, step in zip(data.shape, data.stride(), strict=True))
        )
        memory = tensor_literal(data.as_strided((span,), (1,), 0), device, default)
        start = f", {offset}" if offset else ""
        return f"{memory}.as_strided({tuple(data.shape)}, {data.stride()}{start}).detach()"
    options = "" if data.dtype == default == torch.float32 else f", dtype={data.dtype}"
    moved = "" if device == "cpu" else f".to({device!r})"
    if not data.numel():
        return f"torch.empty({tuple(data.shape)}{options}){moved}"
    if data.numel() > MOST_WRITTEN_OUT:
        return f"unpack({_packed(data)}, {tuple(data.shape)}, {data.dtype}){moved}"
    values = literal(_shortest(data.tolist(), data.dtype), refuse)
    values = "\n        ".join(
        textwrap.wrap(values, _WIDTH - 20, break_long_words=False, break_on_hyphens=False)
    )
    return f"torch.tensor({values}{options}){moved}"


def _shortest(value: Any, dtype: torch.dtype) -> Any:
    """The fewest digits that give the same number in this dtype."""
    if isinstance(value, list):
        return [_shortest(item, dtype) for item in value]
    if isinstance(value, complex):
        return complex(_shortest(value.real, dtype.to_real()), _shortest(value.imag, dtype.to_real()))
    if not (isinstance(value, float) and math.isfinite(value)) or dtype == torch.float64:
        return value
    rounded = [float(f"{value:.{digits}g}") for digits in range(1, 10)]
    stored = torch.tensor(rounded, dtype=dtype).tolist()
    return rounded[stored.index(value)] if value in stored else value


def _packed(data: Tensor) -> str:
    """What the script's `unpack` reads."""
    numbers = torch.view_as_real(data) if data.is_complex() else data
    code, dtype = {torch.float64: ("d", torch.float64)}.get(numbers.dtype, ("f", torch.float32))
    if not numbers.is_floating_point():
        code, dtype = "q", torch.int64
    text = base64.b64encode(zlib.compress(numbers.to(dtype).numpy().tobytes(), 1)).decode()
    lines = "".join(f'\n        "{text[start : start + _WIDTH]}"' for start in range(0, len(text), _WIDTH))
    return f'"{code}",{lines}'
