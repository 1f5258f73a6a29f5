"""The diagonal of `torch.func.hessian` under `vmap`, where the function reads no more of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.base import compat
from gradgauge.engines.symbols import frozen
from gradgauge.joint.rewrites.columns import Rewriter
from gradgauge.joint.rewrites.plan import Plan
from gradgauge.joint.rewrites.rows import Unproven, edge_of, owner_of, same_rows
from gradgauge.joint.rewrites.taylor import Direction, Root

_ON_THE_DIAGONAL = re.compile(r"((?:\.\.\.|\w*)(\w))\2(->.*)")  # an equation of `einsum`, such as bii->b


@dataclass
class _Hessian:
    """`matrices` has one for each row. `diagonals` is made only by a plan."""

    matrices: Tensor
    diagonals: Tensor | None
    is_read: bool = False


def _plain(tensor: Tensor) -> Tensor:
    return tensor if (batch := compat.whole_batch(tensor)) is None else batch


def _steps(tensor: Tensor) -> list[Any]:
    """The size and the stride of each dimension that has several elements."""
    pairs = zip(map(frozen, tensor.shape), map(frozen, tensor.stride()), strict=True)
    return [pair for pair in pairs if pair[0] != 1]


class HessianRewriter(Rewriter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hessians: list[_Hessian] = []

    def better_plan(self, outputs: Sequence[Tensor]) -> Plan | None:
        plan, binding = super().better_plan(outputs), self._recorder.binding
        read = [
            n for n, x in enumerate(self._hessians) if x.is_read and not binding(x.matrices).memory.written
        ]
        if not read or self.hooks.any:
            return plan
        return replace(plan or Plan((), False, {}), hessians=read)

    def require_finite(self, outputs: Sequence[Tensor]) -> int:
        is_used = self._read_by(outputs)
        if any(x.diagonals is not None and is_used(owner_of(x.matrices)) for x in self._hessians):
            raise Unproven("the rest of a Hessian is read too")
        return super().require_finite(outputs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._hessians and not kwargs and (made := self._from_diagonal(func, args)) is not None:
            return made
        made = super().call(func, args, kwargs)
        if func is Tensor.unflatten and compat.in_one_vmap() and not self.is_rewriting:
            if asked := compat.hessian_being_shaped():
                self._note(made, *asked)
        elif self._hessians and isinstance(made, Tensor):
            return self._if_diagonal(made)
        return made

    def _from_diagonal(self, func: Any, args: Any) -> Tensor | None:
        """These take the diagonal where no mode sees it."""
        is_einsum = func is torch.einsum and len(args) == 2 and isinstance(args[0], str)
        if not (
            is_einsum or (func in (torch.trace, Tensor.trace, torch.diag, Tensor.diag) and len(args) == 1)
        ):
            return None
        if not isinstance(matrix := args[-1], Tensor) or not self._holding(_plain(matrix)):
            return None
        equation = _ON_THE_DIAGONAL.fullmatch(args[0].replace(" ", "")) if is_einsum else None
        if not (equation if is_einsum else matrix.dim() == 2):
            return None
        diagonal = self._if_diagonal(matrix.diagonal(0, -2, -1))
        if equation:
            return torch.einsum(equation[1] + equation[3], diagonal)
        return diagonal.sum() if func.__name__ == "trace" else diagonal.clone()

    def _holding(self, view: Tensor) -> _Hessian | None:
        return next((x for x in self._hessians if owner_of(x.matrices) is owner_of(view)), None)

    def _note(self, made: Tensor, function: Callable[..., Any], arguments: Sequence[Any], place: int) -> None:
        matrices, point = compat.whole_batch(made), arguments[place]
        points = compat.whole_batch(point) if isinstance(point, Tensor) and point.dim() == 1 else None
        if matrices is None or points is None or compat.autocast_active():
            return
        if len(_steps(matrices)) == 3 and type(frozen(points.shape[1])) is int and len(_steps(points)) == 2:
            is_planned = self._plan and len(self._hessians) in self._plan.hessians
            diagonals = self._diagonals(function, list(arguments), place, points) if is_planned else None
            self._hessians.append(_Hessian(matrices, diagonals))

    def _diagonals(
        self, function: Callable[..., Any], arguments: list[Any], place: int, points: Tensor
    ) -> Tensor:
        """The function runs once more, under vmap alone, so that plain autograd has its graph."""
        with self._rewriting():
            with compat.outside_transforms():
                points = points.clone() if points.requires_grad else points.detach().requires_grad_()
            arguments[place] = compat.each_row(points)
            with self:
                values = compat.whole_batch(function(*arguments))
            with compat.outside_transforms():
                self._coordinates.append((edge_of(points), points))
                number, columns = len(self._coordinates) - 1, tuple(range(points.shape[1]))
                root = values is not None and Root(edge_of(values), values, torch.ones_like(values))
                if not (root and self._proven(root, number)):
                    raise Unproven("a function of a row has an op without a rule")
                made = self._taylor().with_reverse_sweep(root, (Direction(number, columns),) * 2)
                if made is None:
                    raise Unproven("a derivative is constant")
                self._results.append(made)
                return made.expand(len(columns), points.shape[0]).T

    def _if_diagonal(self, made: Tensor) -> Tensor:
        """A view of the whole diagonal, or of one element of it."""
        view = _plain(made)
        hessian = None if compat.is_transformed(view) else self._holding(view)
        if not hessian or not same_rows(view.shape, hessian.matrices.shape):
            return made
        whole, width = hessian.matrices, hessian.matrices.shape[-1]
        step, rows = whole.stride(-1) + whole.stride(-2), _steps(whole)[0]
        starts = [frozen(whole.storage_offset() + n * step) for n in range(width)]
        start = frozen(view.storage_offset())
        is_whole = _steps(view) == [rows, (frozen(width), frozen(step))] and start == starts[0]
        if not (is_whole or (_steps(view) == [rows] and start in starts)):
            return made
        hessian.is_read = True
        if hessian.diagonals is None:
            return made
        self._replaced.append(whole)
        with compat.outside_transforms():
            part = hessian.diagonals if is_whole else hessian.diagonals[:, starts.index(start)]
            part = part.reshape(view.shape).clone()
            part = part if view.requires_grad else part.detach()
        return part if view is made else compat.each_row(part)
