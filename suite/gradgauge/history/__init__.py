"""Verdicts and speeds over commits and torch versions, as asv benchmarks."""

from gradgauge.history.suites import case_benchmarks, matrix_benchmarks

__all__ = ["case_benchmarks", "matrix_benchmarks"]
