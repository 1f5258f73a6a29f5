"""Box IoU, warmed up in one state of `requires_grad` and then called in the other."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradgauge.backends.base import Backend
from gradgauge.case import Case
from gradgauge.case.prepared import PreparedCase
from gradgauge.runner.timed_step import GIVEN, TimedStep
from gradgauge.runner.timing import race
from gradgauge.scenarios.figure import Figure
from gradgauge.steps.call import Call


def iou(
    x1: Tensor, y1: Tensor, w1: Tensor, h1: Tensor, x2: Tensor, y2: Tensor, w2: Tensor, h2: Tensor
) -> Tensor:
    width = (torch.min(x1 + w1, x2 + w2) - torch.max(x1, x2)).clamp(min=0.0)
    height = (torch.min(y1 + h1, y2 + h2) - torch.max(y1, y2)).clamp(min=0.0)
    shared = width * height
    return shared / (w1 * h1 + w2 * h2 - shared).clamp(min=1e-5)


def case(rows: int, columns: int, identical_boxes: bool = False) -> Case:
    boxes = torch.randn(8, rows, columns).exp()
    if identical_boxes:
        boxes[4:, 0, 0] = boxes[:4, 0, 0]  # a perfect prediction, on which every min and max ties
    return Case(iou, tuple(side.clone().requires_grad_() for side in boxes))


def wasted_intermediates(prepared: PreparedCase, backend: Backend, warmup: int) -> Iterator[Figure]:
    """A plan made for gradients writes out what the backward would need, even when none follows."""
    frozen = Call("frozen", requires_grad=frozenset())
    after_grad = TimedStep.of(prepared, backend, GIVEN, warmup).switched_to(frozen)
    after_frozen = TimedStep.of(prepared, backend, frozen, warmup)
    for step in (after_grad, after_frozen) * 3:
        step()
    cost = race(after_grad, after_frozen).speedup
    sentence = (
        f"A no-grad call takes {cost:.3g}x as long after a warm-up with gradients as after one without."
    )
    yield Figure("no_grad_after_grad_warmup", cost, "x", sentence)
