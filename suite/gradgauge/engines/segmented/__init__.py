"""What TensorRT and ONNX Runtime share: lower a graph, cut it into segments, build and chain them."""

from gradgauge.engines.segmented.engine import SegmentedEngine
from gradgauge.engines.segmented.plan import BuildError, Plan, SizeRanges, TensorSpec

__all__ = ["BuildError", "Plan", "SegmentedEngine", "SizeRanges", "TensorSpec"]
