"""Plumbing that knows nothing of gradients."""
