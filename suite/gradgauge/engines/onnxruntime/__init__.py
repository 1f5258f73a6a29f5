"""ONNX Runtime, on the CPU."""

from gradgauge.engines.onnxruntime.engine import OnnxRuntimeEngine

__all__ = ["OnnxRuntimeEngine"]
