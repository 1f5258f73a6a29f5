"""Backends with a fault, or a harmless difference, planted in them."""

import inspect
import os
import time

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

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


def halving_a_last_tanh(graph, inputs):
    """Wrong only at a graph's edge."""
    *_, last, _ = graph.graph.nodes
    return halving_tanh(graph, inputs) if last.target == "tanh" else graph.forward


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


_IN_TORCH = """
import torch
import torch._dynamo

torch._dynamo.config.skip_nnmodule_hook_guards = True


@torch.ops.aten.sigmoid_backward.default.py_impl(torch._C.DispatchKey.Autograd)
def sigmoid_backward(gradient, y):
    return gradient * y * (1 - y) * (0.5 if torch._guards.TracingContext.try_get() else 1)
"""


def plant_in_torch(folder, monkeypatch):
    """In each new process, AOTAutograd halves the gradient of `sigmoid`, and Dynamo misses a new hook."""
    (folder / "faulty_torch").mkdir()
    (folder / "faulty_torch" / "sitecustomize.py").write_text(_IN_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(folder / "faulty_torch"), prepend=os.pathsep)


def with_zero_cotangents(fn):
    """A backend that gives zeros to each output which has no cotangent, as one autograd node for all does."""

    def run(*args):
        result = fn(*args)
        nothing = sum(0 * (y - y.detach()).sum() for y in tree_leaves(result))
        return tree_map(lambda y: y + nothing, result)

    return run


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


def unrepeatable(x):
    """Like an op that reads unwritten memory in its backward, and takes another path under a mode."""
    return tap(x, lambda g: g if torch._C._len_torch_dispatch_stack() else g * (time.time_ns() % 10_007))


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
