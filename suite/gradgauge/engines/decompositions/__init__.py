"""ATen ops written in simpler ones. Each rule takes the op's own arguments, and may return NotImplemented.

No rule needs more memory than a fixed multiple of its inputs and results.
"""

from typing import Any

from gradgauge.engines.decompositions import (
    attention,
    convolution,
    pooling,
    resampling,
    scatter,
    shapes,
    statistics,
)
from gradgauge.engines.decompositions.promotion import promoted

__all__ = ["LACKING", "PLAINER", "promoted"]

# Used wherever an engine can run the result: they remove what converters mishandle.
PLAINER: dict[Any, Any] = shapes.PLAINER

# Used for ops that an engine lacks.
LACKING: dict[Any, Any] = {
    **attention.RULES,
    **convolution.RULES,
    **pooling.RULES,
    **resampling.RULES,
    **scatter.RULES,
    **shapes.RULES,
    **statistics.RULES,
}
