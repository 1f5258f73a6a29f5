"""Two versions of a case, alive in two processes that take turns. `gradgauge compare --run` uses this."""
