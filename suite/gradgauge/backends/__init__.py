"""Backends: each turns a callable into a compiled one and shows that compiled code ran."""
