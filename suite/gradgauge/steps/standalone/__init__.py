"""Helpers that the interpreter imports and a reproducer copies, so that both do the same.

They may use only Python 3.8, each other and what a plain `import` brings. A script gets them without their
annotations. Those behind the default probes also keep to torch 1.7.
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


def has_gradients(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def changed_tensor(x: Tensor, change: str, dense: bool = False) -> Tensor:
    """A differentiable change of layout. Only `shrunk`, `expanded` and `constant` change values too."""
    if x.layout != torch.strided or getattr(x, "is_nested", False) or x.is_quantized or not x.numel():
        return x
    if change == "shrunk" and has_gradients(x):  # which keeps signs, zeros and bounds such as |x| <= 1
        draws = cotangent(0, change, x.shape, torch.complex64 if x.is_complex() else torch.float32)
        x = x * (1 - draws.to(x.dtype).abs().clamp(max=1.5) / 6).to(x.device)  # the same in a float64 replay
    elif change == "negated" and has_gradients(x):
        x = x.conj().resolve_conj().conj() if x.is_complex() else torch._neg_view(-x)
    elif change == "offset":
        x = torch.cat([x.new_ones(1), x.reshape(-1)])[1:].view(x.shape)
    elif not x.dim():
        return x
    elif change == "transposed":
        order = list(reversed(range(x.dim())))
        x = x.permute(order).contiguous().permute(order)
    elif change == "channels-last" and x.dim() > 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif change == "sliced":
        x = torch.stack([x, torch.ones_like(x)], -1)[..., 0]
    elif change == "narrowed":
        x = torch.cat([x, torch.ones_like(x)], -1)[..., : x.shape[-1]]
    elif change == "expanded":
        x = x[:1].expand(x.shape)
    elif change == "constant":
        x = x.reshape(-1)[0].expand(x.shape)
    return x.clone(memory_format=torch.contiguous_format) if dense else x
