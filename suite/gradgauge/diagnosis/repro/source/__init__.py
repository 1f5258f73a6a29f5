"""Bundling and editing the user's source."""
