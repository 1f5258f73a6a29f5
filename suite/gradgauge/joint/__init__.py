"""Compiling a function together with its derivatives. `docs/architecture.md` follows a call through it."""

from gradgauge.joint.compiled import compile
from gradgauge.joint.saved.saving import load

__all__ = ["compile", "load"]
