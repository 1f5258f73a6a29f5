"""Random smooth graphs, each with a second form that is equal but for rounding."""

import random

import torch
from torch.nn import functional

from planting import leaf, tap

WIDTH = 12

# Each op as eager has it, and as a compiler might rewrite it.
OPS = [
    (lambda a, b, w: a @ w, lambda a, b, w: (a[:, :, None] * w).sum(1)),
    (lambda a, b, w: a * b, lambda a, b, w: b * a),
    (lambda a, b, w: a + b / 3, lambda a, b, w: a + b * (1 / 3)),
    (lambda a, b, w: a.tanh(), lambda a, b, w: a.tanh()),
    (lambda a, b, w: a.sin() - b, lambda a, b, w: -(b - a.sin())),
    (lambda a, b, w: functional.silu(a), lambda a, b, w: a * a.sigmoid()),
    (lambda a, b, w: a.softmax(-1) * 4, lambda a, b, w: (a - a.logsumexp(-1, keepdim=True)).exp() * 4),
    (
        lambda a, b, w: functional.layer_norm(a, (WIDTH,)),
        lambda a, b, w: (
            (a - a.mean(-1, keepdim=True)) * (a.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
        ),
    ),
    (
        lambda a, b, w: a.cumsum(0) / 2,
        lambda a, b, w: torch.ones(len(a), len(a), dtype=a.dtype).tril() @ a / 2,
    ),
]


def _scale_one_element(gradient, error):
    gradient.view(-1)[gradient.abs().argmax()] *= 1 + error
    return gradient


FAULTS = {
    "scale": lambda gradient, error: gradient * (1 + error),
    "offset": lambda gradient, error: gradient + error * gradient.abs().max(),
    "leak": lambda gradient, error: gradient + error * gradient.roll(1, 0),
    "one element": lambda gradient, error: _scale_one_element(gradient.contiguous(), error),
}


def random_graph(seed, dtype):
    """Returns the arguments, and a maker of the function, rewritten or not and with or without a fault."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    steps = [(chance.choice(OPS), chance.randrange(index + 2)) for index in range(chance.randint(2, 8))]
    args = (
        leaf(6, WIDTH, dtype=dtype),
        leaf(6, WIDTH, dtype=dtype),
        leaf(WIDTH, WIDTH, dtype=dtype, scale=0.3),
    )

    def make(rewritten=False, fault=None):
        def fn(x, y, w):
            values = [y, tap(x, fault) if fault else x]
            for forms, other in steps:
                operands = values[-1], values[other], w
                if rewritten:  # a compiler keeps what lies inside one op in at least float32
                    operands = [value.to(torch.promote_types(dtype, torch.float32)) for value in operands]
                values.append(forms[rewritten](*operands).to(dtype))
            return values[-1]

        return fn

    return args, make
