"""What a trace assumes of each tensor by itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import Size
from gradgauge.joint.ir.sizes import Gaps, Order, gaps_of, order_of, order_of_result


@dataclass(frozen=True)
class TensorGuard:
    """What a trace assumes of a tensor. A `Size` in `shape` is a bare symbol; `is_leaf` may be left open."""

    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_leaf: bool | None
    order: Order
    shape: tuple[int | Size, ...]
    gaps: Gaps = None

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorGuard":
        """One that may carry a tangent counts as requiring grad: forward mode is derived from reverse."""
        layers = compat.layers(tensor)
        requires_grad = any(layer.requires_grad for layer in layers) or compat.may_have_tangent(tensor)
        if len(layers) > 1:
            return cls(tensor.dtype, tensor.device, requires_grad, True, None, (*tensor.shape,))
        gaps = gaps_of(tensor)
        looks = (order_of_result if gaps else order_of)(tensor), (*tensor.shape,), gaps
        return cls(tensor.dtype, tensor.device, requires_grad, tensor.is_leaf, *looks)

    def difference(self, other: "TensorGuard") -> str | None:
        """The first property in which a tensor described by `other` fails this guard."""
        for name in ("dtype", "device", "requires_grad"):
            if getattr(self, name) != getattr(other, name):
                return name
        pairs = zip(self.shape, other.shape, strict=False)
        if len(self.shape) != len(other.shape) or any(type(a) is int and a != b for a, b in pairs):
            return "shape"
        if (self.order, self.gaps) != (other.order, other.gaps):
            return "memory layout"
        return None if self.is_leaf in (None, other.is_leaf) else "is_leaf"
