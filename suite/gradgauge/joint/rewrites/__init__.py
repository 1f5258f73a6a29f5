"""Derivatives with fewer matrix products than nested reverse mode takes.

They are made while the forward is traced, on its fake autograd graph. That graph knows of `detach` and of
custom backwards, which the joint graph does not, and the backward of training then follows from autograd.
"""
