"""The walk over a model's Python objects, and what is built on it."""
