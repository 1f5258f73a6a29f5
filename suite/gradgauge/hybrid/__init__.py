"""Runs what no gradient passes through in an engine, and the rest in PyTorch under ordinary autograd."""

from gradgauge.hybrid.compiler import Hybrid

__all__ = ["Hybrid"]
