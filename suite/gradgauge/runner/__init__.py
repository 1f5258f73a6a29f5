"""Isolation, scheduling and timing."""
