"""Backends with a fault, or a harmless difference, planted in them."""

import inspect

import pytest
import torch

import gradgauge

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason=f"torch {torch.__version__} has no torch.jit.script"
)


def slipping(x):
    """The identity, whose gradient is halved wherever Dynamo compiles it, under any release."""
    return (x + x.detach()) / 2 if torch.compiler.is_dynamo_compiling() else x


def halving_tanh(graph, inputs):
    """A Dynamo backend that keeps every value, and halves the gradient through each `tanh`."""
    for node in list(graph.graph.nodes):
        if node.target in ("tanh", torch.tanh):
            with graph.graph.inserting_before(node):
                stopped = graph.graph.call_method("detach", node.args[:1])
                node.update_arg(0, graph.graph.call_function(torch.lerp, (node.args[0], stopped, 0.5)))
    graph.recompile()
    return graph.forward


# For a case file or a script, after its `import torch`.
SLIPPING, HALVING_TANH = inspect.getsource(slipping), inspect.getsource(halving_tanh)


def plant_backend(folder):
    """Write `halving_tanh` as the backend `planted`. Returns the flags with which a command finds it."""
    (folder / "planted" / "backend").mkdir(parents=True)
    (folder / "planted" / "planted_compiler.py").write_text(f"import torch\n\n\n{HALVING_TANH}")
    (folder / "planted" / "backend" / "planted.yaml").write_text(
        "_target_: gradgauge.backends.dynamo.TorchCompile\nbackend: planted_compiler.halving_tanh\n"
    )
    return ["--config-dir", str(folder / "planted")]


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
