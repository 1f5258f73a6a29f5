"""Reducing a script, and locating its fault."""
