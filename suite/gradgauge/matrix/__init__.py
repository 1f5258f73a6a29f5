"""The matrix that `gradgauge run` works through: its settings, its cells and what is expected of them."""
