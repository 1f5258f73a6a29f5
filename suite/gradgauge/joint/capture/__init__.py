"""Tracing Python code, and checking the trace against eager."""
