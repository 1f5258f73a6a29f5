"""Runs the network that the real converters gave the real builder, layer by layer on the CPU.

It follows TensorRT's documented meaning of each layer, and is no evidence about TensorRT's own kernels.
"""

import operator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch

from gradgauge.engines.tensorrt import TensorRTEngine
from gradgauge.engines.tensorrt.engine import internals

DTYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "INT32": torch.int32, "INT64": torch.int64}
DTYPES |= {"BOOL": torch.bool}
BINARY = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "SUB": torch.sub,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "FLOOR_DIV": torch.floor_divide,
    "POW": torch.pow,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "AND": operator.and_,
    "OR": operator.or_,
    "XOR": operator.xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}
RENAMED = {"RECIP": "reciprocal", "NOT": "logical_not"}
REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}


def axes(bits):
    return [axis for axis in range(8) if bits >> axis & 1]


def elementwise(layer, a, b):
    assert (a.dtype, a.dim()) == (b.dtype, b.dim()), layer.name
    return BINARY[layer.op.name](a, b)


def constant(layer):
    weights = layer.weights if isinstance(layer.weights, np.ndarray) else layer.weights.numpy()
    return torch.from_numpy(weights.copy()).reshape(tuple(layer.shape))


def shuffle(layer, x, shape=None):
    x = x.permute(list(layer.first_transpose)[: x.dim()])
    if shape is not None or (layer.reshape_dims is not None and layer.reshape_dims.__len__() >= 0):
        shape = list(layer.reshape_dims) if shape is None else shape.tolist()
        x = x.reshape(
            [x.shape[at] if not n and layer.zero_is_placeholder else n for at, n in enumerate(shape)]
        )
    return x.permute(list(layer.second_transpose)[: x.dim()])


def sliced(layer, x, start=None, shape=None, stride=None, fill=None):
    given = {"start": start, "shape": shape, "stride": stride}
    bounds = [list(getattr(layer, name)) if it is None else it.tolist() for name, it in given.items()]
    for dim, (first, count, step) in enumerate(zip(*bounds, strict=True)):
        places = first + step * torch.arange(count)
        if layer.mode.name == "WRAP":
            places %= x.shape[dim]
        elif layer.mode.name == "FILL":
            places = torch.where((places >= 0) & (places < x.shape[dim]), places, x.shape[dim])
            x = torch.cat([x, torch.full_like(x.narrow(dim, 0, 1), 0 if fill is None else fill.item())], dim)
        x = x.index_select(dim, places)
    return x


def gather(layer, x, indices):
    if layer.mode.name == "ELEMENT":
        return x.gather(layer.axis, indices.long())
    assert layer.mode.name == "DEFAULT"
    return x[(slice(None),) * layer.axis + (indices.long(),)]


def scatter(layer, x, indices, updates):
    assert layer.mode.name == "ELEMENT"
    return x.scatter(layer.axis, indices.long(), updates)


def fill(layer, shape, start, steps):
    assert layer.operation.name == "LINSPACE"
    places = torch.meshgrid([torch.arange(size) for size in shape.tolist()], indexing="ij")
    return start + sum(step * place for step, place in zip(steps, places, strict=True))


def matrix_multiply(layer, *pair):
    a, b = (x.mT if op.name == "TRANSPOSE" else x for x, op in zip(pair, (layer.op0, layer.op1), strict=True))
    return a @ b


def activation(layer, x):
    if layer.type.name.startswith("GELU"):
        return torch.nn.functional.gelu(x, approximate="tanh" if "TANH" in layer.type.name else "none")
    return getattr(torch, layer.type.name.lower())(x)


def unsqueeze(layer, x, dims):
    return torch.from_numpy(np.expand_dims(x.numpy(), tuple(dims.reshape(-1).tolist())))


# For each type of layer, its class in TensorRT and what it computes.
LAYERS = {
    "ACTIVATION": ("Activation", activation),
    "CAST": ("Cast", lambda layer, x: x),
    "CONCATENATION": ("Concatenation", lambda layer, *parts: torch.cat(parts, layer.axis)),
    "CONSTANT": ("Constant", constant),
    "ELEMENTWISE": ("ElementWise", elementwise),
    "FILL": ("Fill", fill),
    "GATHER": ("Gather", gather),
    "IDENTITY": ("Identity", lambda layer, x: x.clone()),
    "MATRIX_MULTIPLY": ("MatrixMultiply", matrix_multiply),
    "REDUCE": ("Reduce", lambda layer, x: REDUCTIONS[layer.op.name](x, axes(layer.axes), layer.keep_dims)),
    "SCATTER": ("Scatter", scatter),
    "SELECT": ("Select", lambda layer, *operands: torch.where(*operands)),
    "SHAPE": ("Shape", lambda layer, x: torch.tensor(x.shape)),
    "SHUFFLE": ("Shuffle", shuffle),
    "SLICE": ("Slice", sliced),
    "SOFTMAX": ("SoftMax", lambda layer, x: x.softmax(*axes(layer.axes))),
    "TOPK": ("TopK", lambda layer, x: x.topk(layer.k, *axes(layer.axes), largest=layer.op.name == "MAX")),
    "UNARY": ("Unary", lambda layer, x: getattr(torch, RENAMED.get(layer.op.name, layer.op.name.lower()))(x)),
    "UNSQUEEZE": ("Unsqueeze", unsqueeze),
}


def run_network(network, inputs, profile):
    tensorrt = internals().tensorrt
    ends = [network.get_input(index) for index in range(network.num_inputs)]
    values = {end.name: inputs[end.name] for end in ends}
    for end in ends:
        smallest, _, largest = profile.get(end.name, [tuple(end.shape)] * 3)
        assert all(a <= b <= c for a, b, c in zip(smallest, values[end.name].shape, largest, strict=True))
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    makers = {layer.get_output(place).name: layer for layer in layers for place in range(layer.num_outputs)}

    def run(layer):
        read = [layer.get_input(place) for place in range(layer.num_inputs)]
        for end in read:
            if end is not None and end.name not in values:  # a layer may get an input that is added later
                run(makers[end.name])
        kind, compute = LAYERS[tensorrt.ILayer.type.fget(layer).name]
        layer.__class__ = getattr(tensorrt, f"I{kind}Layer")
        made = compute(layer, *(None if end is None else values[end.name] for end in read))
        for place, value in enumerate(made if isinstance(made, tuple) else [made]):
            end = layer.get_output(place)
            values[end.name] = value.to(DTYPES[end.dtype.name]).contiguous()

    for layer in layers:
        run(layer)
    return values


@contextmanager
def tensorrt_on_cpu():
    """Inside, the TensorRT engine takes CPU tensors. It gives the list of the plans that get built."""
    with TensorRTEngine().library():
        library = internals()
    plans, interpreters, latest, build = [], {}, [], library.build

    class Kept(library._Interpreter):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            latest[:] = [self]

    def recorded(*args):
        plans.append(plan := build(*args))
        interpreters[id(plan)] = latest[0]
        return plan

    def load(plan):
        def run(*tensors):
            inputs = dict(zip([*plan.inputs, *plan.formulas], tensors, strict=True))
            values = run_network(interpreters[id(plan)].ctx.net, inputs, plan.profile)
            return [values[name] for name in plan.outputs]

        return run

    with (
        patch.multiple(library, _Interpreter=Kept, build=recorded, load=load),
        patch.object(TensorRTEngine, "unavailable", lambda self, device: None),
        patch.object(TensorRTEngine, "identity", lambda self: str(np.random.default_rng().random())),
    ):
        yield plans
