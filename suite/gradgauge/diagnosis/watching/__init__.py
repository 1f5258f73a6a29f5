"""Judging the real steps of a training run. `docs/architecture.md` follows one through it."""
