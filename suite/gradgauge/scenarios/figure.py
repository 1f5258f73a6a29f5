"""What a scenario's study returns. A study is called with the prepared case and a backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    detail: str
    data: Mapping[str, Any] = field(default_factory=dict)
