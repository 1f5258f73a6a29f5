"""Telling a small fault from ReLUs that rounding happened to flip.

In a large network some unit always lies within rounding of its kink. One flip moves every gradient
upstream by up to a percent, and the allowance has to admit that. But a flip is an accident of the exact
values, and a fault is not: only a fault gives the same difference again when the values are jittered.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradgauge.case.cloning import is_writable
from gradgauge.oracle.allowance import TensorComparison, elements, median_size
from gradgauge.oracle.finding import Fault, difference
from gradgauge.oracle.reference import Reference
from gradgauge.steps.call import Call
from gradgauge.steps.interpreter import Interpreter, Variation
from gradgauge.steps.observation import Item
from gradgauge.steps.standalone import seeded

# Far above float32's rounding, yet too small to change the gradient much.
_JITTER = 4e-5
_RUNS = 6
_AGREEING_RUNS = 3
_AGREEMENT = 0.1
_EAGER_IS_NEARER = 30


def _jitter(run: int, tensors: dict[Any, Tensor]) -> None:
    for name, tensor in tensors.items():
        if is_writable(tensor):
            size = tensor.abs().nan_to_num(0, 0, 0)
            if tensor.requires_grad:  # step off exact kinks too, where another subgradient is valid
                size += median_size(elements(tensor)) or 1e-2
            direction = torch.rand(tensor.shape, generator=seeded("jitter", name, run), device="cpu") - 0.5
            tensor += (size * direction.to(tensor.device) * _JITTER).to(tensor.dtype)


def persistent_fault(
    reference: Reference, backend: Interpreter, call: Call, suspects: Collection[Item]
) -> Fault | None:
    """This changes both sides' parameters, so it must come after a series's last call."""
    differences: dict[Item, list[tuple[Tensor, Tensor]]] = {item: [] for item in suspects}
    for run in range(_RUNS):
        variation = Variation(adjust=partial(_jitter, run))
        _jitter(run, reference.cotangents)
        answer = reference.ask(call, variation, keep_cotangents=run > 0)
        if answer.seen.error:  # the values have left the function's domain, where a GPU would assert
            break
        seen = backend.run(call, variation)
        for item in list(differences):
            wanted, got = answer.seen.values.get(item), seen.values.get(item)
            if not (isinstance(wanted, Tensor) and isinstance(got, Tensor) and wanted.shape == got.shape):
                del differences[item]
                continue
            comparison = TensorComparison(wanted, got, is_gradient=True)
            if not (far := comparison.far_beyond_floor()).any():
                del differences[item]
                continue
            differences[item].append(((comparison.got - comparison.eager).nan_to_num(0, 0, 0), far))
            if _recurs(differences[item]) and (exact := answer.in_float64(variation)):
                own_error = (comparison.eager - elements(exact.values[item]))[far].norm()
                is_nearer = differences[item][-1][0][far].double().norm() > _EAGER_IS_NEARER * own_error
                # Rounding that is coarser than the jitter, as in half precision, flips the same units again.
                if is_nearer and own_error < _JITTER / 4 * comparison.eager[far].norm():
                    return difference(item, wanted, comparison, comparison.excess())
        if not differences:
            break
        reference.advance(answer, seen)
    return None


def _recurs(differences: list[tuple[Tensor, Tensor]]) -> bool:
    """Whether the newest difference was seen in enough of the earlier runs."""
    newest, far = differences[-1]

    def is_alike(earlier: Tensor, also_far: Tensor) -> bool:
        either = far | also_far
        return bool((newest - earlier)[either].double().norm() < _AGREEMENT * newest[either].double().norm())

    return sum(is_alike(*earlier) for earlier in differences[:-1]) >= _AGREEING_RUNS - 1
