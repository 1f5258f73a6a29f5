"""`gradgauge explain`: where a cell's fault lies, and what to do about it."""
