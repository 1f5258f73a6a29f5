"""Printing a script."""
