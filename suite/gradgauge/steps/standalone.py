"""Helpers that the interpreter imports and a reproducer copies, so that both do the same.

They may use only torch 1.7, Python 3.8 and each other. A script gets them without their annotations.
"""

import zlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor


def seeded(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(parts).encode()))


def cotangent(seed: int, name: object, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Random signs and sizes from 0.5 to 1.5: no element is muted, and no two are interchangeable."""
    real = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    size = (*shape, 2) if dtype.is_complex else shape
    draws = torch.empty(size, dtype=real, device="cpu").uniform_(-1, 1, generator=seeded(seed, name))
    draws += (draws >= 0).to(real) - 0.5
    return (torch.view_as_complex(draws) if dtype.is_complex else draws).to(dtype)


def only(tensors: Mapping[str, Tensor], names: Collection[str] | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if names is None or name in names}
