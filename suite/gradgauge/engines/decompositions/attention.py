"""Fused attention, and its backward. Queries go a block at a time, which bounds the scores."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradgauge.engines.ops import by_op
from gradgauge.engines.symbols import upper_bound

QUERY_BLOCK = 256
_TOTALS_BLOCK = 32  # CUDA's memory-efficient kernel pads the log-sum-exp to a multiple of this


def _scores(
    query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    length = query.shape[-2]
    # Counting the blocks fixes a symbolic length, so one that is known to be short takes a single block.
    is_short = upper_bound(length) <= (QUERY_BLOCK if isinstance(length, int) else 4 * QUERY_BLOCK)
    for start in [0] if is_short else range(0, length, QUERY_BLOCK):
        rows = slice(start, length if is_short else min(start + QUERY_BLOCK, length))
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
    of_mask: list[Tensor] | None = None,
) -> Any:
    """`of_mask` receives the gradient of the scores, a block at a time."""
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
        of_scores = weights * (part @ value.mT - (part * output[..., rows, :]).sum(-1, keepdim=True))
        if of_mask is not None:
            of_mask.append(of_scores)
        of_scores = of_scores * scale
        of_query.append(of_scores @ key)
        keys, values = of_scores.mT @ query[..., rows, :], weights.mT @ part
        of_key, of_value = (keys, values) if of_key is None else (of_key + keys, of_value + values)
    if key_heads != key.shape[1]:
        of_key, of_value = (x.unflatten(1, (key_heads, -1)).sum(2) for x in (of_key, of_value))
    return torch.cat(of_query, -2).to(dtype), of_key.to(dtype), of_value.to(dtype)


def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    gives_totals: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """CUDA's kernel for float32 and for masks. Without dropout, its seed and offset mean nothing."""
    if dropout:
        return NotImplemented
    output, totals = attention(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)
    if gives_totals:
        length = query.shape[-2]
        padded = (length + _TOTALS_BLOCK - 1) // _TOTALS_BLOCK * _TOTALS_BLOCK
        padding = totals.new_full((*totals.shape[:-1], _TOTALS_BLOCK), math.inf)
        totals = torch.cat([totals, padding], -1).index_select(-1, torch.arange(padded, device=query.device))
    seed = query.new_zeros((), dtype=torch.long)
    return output, totals if gives_totals else totals[..., :0], seed, seed


def efficient_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    log_total: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: Sequence[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if dropout:
        return NotImplemented
    of_bias: list[Tensor] = []
    log_total = log_total.index_select(-1, torch.arange(query.shape[-2], device=query.device))
    gradients = attention_backward(
        grad, query, key, value, output, log_total, 0.0, causal, attn_mask=bias, scale=scale, of_mask=of_bias
    )
    if bias is None or not wanted[3]:
        return *gradients, None
    return *gradients, torch.cat(of_bias, -2).sum_to_size(bias.shape).to(bias.dtype)


def cudnn_attention(*args: Any, scale: float | None = None) -> Any:
    """Only the output, so it serves where no backward follows. Its first arguments are the same."""
    made = efficient_attention(*args[:7], scale=scale)
    return made if made is NotImplemented else (made[0], *[None] * 8)


def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    weights = x.softmax(dim, dtype=dtype)
    return torch.where(x.amax(dim, keepdim=True) == -math.inf, weights.new_zeros(()), weights)


RULES = by_op(
    {
        "_scaled_dot_product_flash_attention_for_cpu.default": attention,
        "_scaled_dot_product_flash_attention_for_cpu_backward.default": attention_backward,
        "_scaled_dot_product_efficient_attention.default": efficient_attention,
        "_scaled_dot_product_efficient_attention_backward.default": efficient_attention_backward,
        "_scaled_dot_product_cudnn_attention.default": cudnn_attention,
        "_safe_softmax.default": safe_softmax,
    }
)
