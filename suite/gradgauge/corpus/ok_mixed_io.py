"""Dict, integer, bool, string and None values go in and out, and one float input is never used."""

from typing import Any

import torch
from torch import Tensor


def fn(batch: dict[str, Tensor], power: int, mode: str) -> dict[str, Any]:
    picked = batch["table"][batch["rows"]] ** power
    value = picked.masked_fill(~batch["keep"], 0.0) if mode == "masked" else picked
    return {"value": value, "best": value.argmax(), "positive": value > 0, "count": len(value), "extra": None}


def case() -> tuple:
    torch.manual_seed(0)
    batch = {
        "table": torch.randn(4, requires_grad=True),
        "rows": torch.tensor([3, 0, 3]),
        "keep": torch.tensor([True, False, True]),
        "unused": torch.randn(2, requires_grad=True),
    }
    return fn, (batch, 3, "masked")
