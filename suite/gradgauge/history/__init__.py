"""Verdicts and speeds over commits and torch versions, as asv benchmarks."""

from gradgauge.history.suites import track_cases, track_matrix

__all__ = ["track_cases", "track_matrix"]
