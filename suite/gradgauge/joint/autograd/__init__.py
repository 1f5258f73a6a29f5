"""Graphs as nodes of autograd, and their builds."""
