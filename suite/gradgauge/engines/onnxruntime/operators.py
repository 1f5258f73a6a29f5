"""Translations that replace the exporter's, where that one is slow or gives other values than eager."""

from typing import Any

import torch

aten = torch.ops.aten

OPERATORS: dict[Any, Any] = {}
