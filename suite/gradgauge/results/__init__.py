"""What a run found, and its file. Nothing here imports torch."""

from gradgauge.results.rows import Cell, Measurement, Results, Row, Standing, TensorError, Timing, Verdict
from gradgauge.results.store import dumps, load_results, save_results

__all__ = [
    "Cell",
    "Measurement",
    "Results",
    "Row",
    "Standing",
    "TensorError",
    "Timing",
    "Verdict",
    "dumps",
    "load_results",
    "save_results",
]
