"""Deciding whether a trace can be used again."""
