"""TensorRT, through Torch-TensorRT. Everything but running an engine works with no GPU."""

from gradgauge.engines.tensorrt.engine import TensorRTEngine

__all__ = ["TensorRTEngine"]
