"""ATen programs as data."""
