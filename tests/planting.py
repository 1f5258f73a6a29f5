"""Backends with a fault, or a harmless difference, planted in them."""

import torch

import gradgauge


def judged(fn, args, backend="eager", probe="first_order", kwargs=None):
    (cell,) = gradgauge.check(fn, args, kwargs, backends=[backend], probes=[probe], isolate=False).cells
    return cell


def swapped_for(other):
    """A backend that runs another function in place of the case."""
    return lambda fn: other


def tap(x, change):
    """The identity, with `change` applied to the gradient that passes back through it."""

    class Tap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value.clone()

        @staticmethod
        def backward(ctx, gradient):
            return change(gradient if gradient.storage_offset() else gradient.clone())

    return Tap.apply(x)


def tampering(change, argument=0):
    """A backend that changes the gradient for one argument."""

    def compile_(fn):
        return lambda *args: fn(*args[:argument], tap(args[argument], change), *args[argument + 1 :])

    return compile_


def leaf(*shape, dtype=torch.float32, scale=1.0):
    return (
        (torch.randn(*shape, dtype=torch.complex128 if dtype.is_complex else torch.float64) * scale)
        .to(dtype)
        .requires_grad_()
    )
