"""Compiling a function together with its derivatives.

A call is surveyed (`survey`), rehearsed in eager (`rehearsal`) and traced through real autograd onto
one tape (`tracer`, `recorder`). Stages are cut from the tape (`staging`), built by an engine
(`executable`) and run as nodes of autograd (`stage`). `dispatcher` decides when a trace applies.
"""

from gradgauge.joint.compiled import compile
from gradgauge.joint.saving import load

__all__ = ["compile", "load"]
