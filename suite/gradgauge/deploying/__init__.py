"""Taking a model to an engine: how it would be split, and files that need no gradgauge."""
