"""Fused attention on the CPU, and its backward. Queries go a block at a time, which bounds the scores."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

QUERY_BLOCK = 256


def _scores(
    query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    length = query.shape[-2]
    for start in range(0, length, QUERY_BLOCK):
        rows = slice(start, min(start + QUERY_BLOCK, length))
        scores = query[..., rows, :] @ key.mT * scale
        if mask is not None:
            scores = scores + (mask[..., rows, :] if mask.shape[-2] > 1 else mask)
        if causal:
            asks = torch.arange(rows.start, rows.stop, device=query.device).unsqueeze(1)
            later = torch.arange(key.shape[-2], device=query.device) > asks
            scores = torch.where(later, scores.new_full((), -math.inf), scores)
        yield rows, scores


def _widened(heads: int, *tensors: Tensor) -> list[Tensor]:
    """In at least float32, and with a head for each query head."""
    wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    return [x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in wide]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """The output, and each row's log-sum-exp. Both are zero for a row that is masked throughout."""
    if dropout:
        return NotImplemented
    dtype = query.dtype
    query, key, value = _widened(query.shape[1], query, key, value)
    outputs, totals = [], []
    for _, scores in _scores(
        query, key, causal, attn_mask, query.shape[-1] ** -0.5 if scale is None else scale
    ):
        top = scores.amax(-1, keepdim=True)
        masked = top == -math.inf
        top = torch.where(masked, top.new_zeros(()), top)
        weights = (scores - top).exp()
        total = torch.where(masked, top.new_ones(()), weights.sum(-1, keepdim=True))
        outputs.append(weights @ value / total)
        totals.append(top + total.log())
    return torch.cat(outputs, -2).to(dtype), torch.cat(totals, -2).squeeze(-1)


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout:
        return NotImplemented
    dtype, key_heads = query.dtype, key.shape[1]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    grad, query, key, value, output = _widened(query.shape[1], grad, query, key, value, output)
    of_query: list[Tensor] = []
    of_key: Any = None
    of_value: Any = None
    for rows, scores in _scores(query, key, causal, attn_mask, scale):
        weights = (scores - log_total[..., rows].unsqueeze(-1)).exp()
        part = grad[..., rows, :]
        of_scores = weights * (part @ value.mT - (part * output[..., rows, :]).sum(-1, keepdim=True)) * scale
        of_query.append(of_scores @ key)
        keys, values = of_scores.mT @ query[..., rows, :], weights.mT @ part
        of_key, of_value = (keys, values) if of_key is None else (of_key + keys, of_value + values)
    if key_heads != key.shape[1]:
        of_key, of_value = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (of_key, of_value))
    return torch.cat(of_query, -2).to(dtype), of_key.to(dtype), of_value.to(dtype)


def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    weights = x.softmax(dim, dtype=dtype)
    return torch.where(x.amax(dim, keepdim=True) == -math.inf, weights.new_zeros(()), weights)


RULES = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention_backward,
    aten._safe_softmax.default: safe_softmax,
}
