"""Derivatives in any mix of modes, held against finite differences."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradgauge.steps.standalone import cotangent, has_gradients

Named = dict[str, Tensor]


def weights_for(results: Mapping[str, Tensor], order: int) -> Named:
    return {name: cotangent(order, name, y.shape, y.dtype).to(y.device) for name, y in results.items()}


def inner_product(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> tuple[float, float]:
    """The sum, and the norm of its terms."""
    pairs = [(first[name].detach().to_dense(), second[name]) for name in second if name in first]
    terms = [(a.to(torch.promote_types(a.dtype, torch.float64)).conj() * b).real for a, b in pairs]
    return sum(float(t.sum()) for t in terms), sum(float(t.square().sum()) for t in terms) ** 0.5


def direction_for(x: Tensor, name: str, turn: object) -> Tensor:
    """Zeros and symmetry stay as they are, since an op may rely on either."""
    step = cotangent(0, (name, turn), x.shape, x.dtype).to(x.device)
    if x.dim() > 1 and x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mH):
        step = (step + step.mH) / 2
    return step * x.abs() if (x != 0).any() else step


def refuse_once_differentiable(results: Mapping[str, Tensor]) -> None:
    waiting, seen = [y.grad_fn for y in results.values()], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if node.name().endswith("::Error"):
                raise NotImplementedError("a Function is marked once_differentiable")
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]


def derivative(modes: str, forward: Any, leaves: Named, steps: list[Named], how: str) -> Named:
    """`modes` has R for reverse and F for forward mode, innermost first. `steps` holds each order's tangents.

    `how` is "last" for a result, "backward" for one that `autograd.grad` cannot give,
    "inner" where another derivative follows, or "func" for `torch.func`,
    which alone can nest forward mode.
    """
    if not modes:
        return forward(leaves)
    order, dual = len(modes), torch.autograd.forward_ad

    def inner(moved: Named) -> Named:
        return derivative(modes[:-1], forward, moved, steps, "func" if how == "func" else "inner")

    if how == "func" and modes[-1] == "F":
        return torch.func.jvp(inner, (leaves,), (steps[order - 1],))[1]
    if how == "func":
        results, pull = torch.func.vjp(inner, leaves)[:2]
        return pull(weights_for(results, order))[0]
    if modes[-1] == "F":
        with dual.dual_level():
            with torch.no_grad():  # in place, which reaches a parameter wherever it is held
                for name, x in leaves.items():
                    x.copy_(dual.make_dual(x.detach().clone(), steps[order - 1][name].clone()))
            pairs = {name: dual.unpack_dual(y) for name, y in inner(leaves).items()}
        return {name: y * 0 if tangent is None else tangent for name, (y, tangent) in pairs.items()}
    results = {name: y for name, y in inner(leaves).items() if y.requires_grad}
    refuse_once_differentiable(results)
    # A once_differentiable backward shows in the graph only if its cotangent requires grad.
    weights = [w.requires_grad_(how == "inner") for w in weights_for(results, order).values()]
    if how == "backward":  # as through a reentrant checkpoint
        for x in leaves.values():
            x.grad = None
        torch.autograd.backward(list(results.values()), weights)
        return {name: x * 0 if x.grad is None else x.grad for name, x in leaves.items()}
    found = torch.autograd.grad(
        list(results.values()), list(leaves.values()), weights, create_graph=how == "inner", allow_unused=True
    )
    return {name: x * 0 if g is None else g for (name, x), g in zip(leaves.items(), found)}


@contextlib.contextmanager
def borrowed(tensors: Mapping[str, Tensor], widens: bool) -> Iterator[Named]:
    """Gives the tensors' values, in float64 if asked, and puts their own data back afterwards."""
    own, default = {name: x.data for name, x in tensors.items()}, torch.get_default_dtype()
    torch.set_default_dtype(torch.float64 if widens else default)
    try:
        yield {
            name: x.to(torch.promote_types(x.dtype, torch.float64)) if widens and has_gradients(x) else x
            for name, x in own.items()
        }
    finally:
        torch.set_default_dtype(default)
        for name, x in tensors.items():
            x.data, x.grad = own[name], None


def settled_slope(claimed: float, scale: float, measure: Any, epsilon: float) -> tuple[str, float, float]:
    """Whether finite differences agree with the claim, refute it or cannot tell; their value; their room."""
    precise = epsilon < 1e-10
    lengths = [1e-5, 1e-6, 1e-4, 1e-3, 1e-2] if precise else [3e-3, 1e-3, 1e-2, 3e-2]
    found, bends = {}, []
    for length in lengths:
        slope, noise, bend = measure(length)
        bends.append(bend)
        room = (1e-5 if precise else 1e-2) * max(scale, abs(slope)) + 4 * noise
        if abs(claimed - slope) <= room and noise <= 0.01 * max(scale, abs(slope)):
            return "agrees", slope, room
        found[length] = slope, room
    slopes = [found[length] for length in sorted(found)]
    # Three lengths in a row must agree, and no other length may come near the claim.
    runs = [slopes[start : start + 3] for start in range(len(slopes) - 2)]
    spread, (slope, room) = min((max(run)[0] - min(run)[0], run[1]) for run in runs)
    gap, nearest = abs(claimed - slope), min(abs(claimed - each) for each, _ in slopes)
    # A value that is held constant can tie with its source at every point. That bend stays at any length.
    if gap > 10 * spread + room + 2 * min(bends) and nearest > gap / 2:
        return "refutes", slope, room
    return "agrees" if nearest <= 0.01 * scale else "unsure", slope, max(room, 2 * nearest)


def cross_check(
    modes: str,
    forward: Callable[..., Named],
    leaves: Named,
    tensors: Named,
    stops: Any,
    widens: bool,
    turn: int,
    least_epsilon: float = 0.0,
) -> tuple[str, float, float, float]:
    """The last of the `modes` along one direction, at a point just beside the given one and off its kinks.

    Returns the outcome, the claimed slope, the measured one, and the relative error that would have shown.
    """
    nests = modes.count("F") > 1
    with borrowed(tensors, widens) as point:
        for name in leaves:
            x = point[name]
            beside = direction_for(x, name, turn).abs()
            point[name] = x - x.sgn() * beside / 64 if (x != 0).any() else x + beside / 16
        steps = [{x: direction_for(point[x], x, (turn, n)) for x in leaves} for n in range(len(modes))]
        step = steps[-1]

        kept: list[str] = []

        def stopped(moved: Named) -> Named:
            with contextlib.nullcontext() if nests else stops.forward():
                results = forward(moved)
            kept[:] = kept or [name for name, y in results.items() if y.requires_grad]
            return {name: results[name] for name in kept}

        def at(word: str, distance: float, how: str) -> Named:
            for name, x in tensors.items():
                if not x.is_leaf:  # the function wrote into it
                    x.detach_()
                x.data = point[name] + distance * step[name] if name in leaves else point[name].clone()
            return derivative(word, stopped, leaves, steps, "func" if nests else how)

        def below(distance: float) -> Named:
            return {name: y.detach().clone() for name, y in at(modes[:-1], distance, "inner").items()}

        at("", 0, "inner")  # inside torch.func, a result does not say whether it requires grad
        if stops.is_first_order and modes != "R":
            raise NotImplementedError("it has a gradient that only backward() can give")
        centre = below(0)
        weights = weights_for(centre, len(modes))
        at_centre = inner_product(centre, weights)
        epsilon = max(least_epsilon, *(torch.finfo(x.dtype).eps for x in [*centre.values(), *step.values()]))

        # A derivative far below the function's own rounding is what a cancellation left over.
        # Each order adds more terms that may cancel.
        plain = at("", 0, "inner")
        plain_size = inner_product(plain, weights_for(plain, 0))[1] * 16 ** len(modes)
        # A GPU's sums come in any order, so two calls may differ by their rounding.
        if not abs(inner_product(below(0), weights)[0] - at_centre[0]) <= 16 * epsilon * at_centre[1]:
            raise NotImplementedError("the result is NaN, or changes from call to call")

        def measure(length: float) -> tuple[float, float, float]:
            """The slope, its noise, and how far the slopes on its two sides differ."""
            (ahead, size), (behind, _) = (inner_product(below(way * length), weights) for way in (1, -1))
            bend = abs(ahead + behind - 2 * at_centre[0]) / length
            return (ahead - behind) / (2 * length), (size / length + plain_size) * epsilon, bend

        stops.is_claim = True
        claim = at(modes, 0, "backward" if stops.is_first_order else "last")
        stops.is_claim = False
        claimed, scale = inner_product(claim, weights if modes[-1] == "F" else step)
        if claimed != claimed:
            raise NotImplementedError("the derivative is NaN")
        outcome, slope, room = settled_slope(claimed, scale, measure, epsilon)
    return outcome, claimed, slope, room / (max(scale, abs(slope)) or 1)


def finite_at_point(
    modes: str, forward: Callable[..., Named], leaves: Named, tensors: Named
) -> tuple[str, float, float, float]:
    """Whether a derivative is finite at the given point and in the case's own dtype, if it exists there.

    It does if float64 gives the same values from both sides. The result is like that of `cross_check`.
    """

    def at(distance: float, widens: bool) -> Tensor:
        with borrowed(tensors, widens) as point:
            for name, x in tensors.items():
                step = cotangent(0, name, x.shape, point[name].dtype).to(x.device) if name in leaves else 0
                x.detach_() if not x.is_leaf else None
                x.data = point[name] + distance * step if name in leaves else point[name].clone()
            found = derivative(modes, forward, leaves, [], "last")
            return torch.cat([y.detach().to_dense().abs().flatten().double() for y in found.values()])

    if (own := at(0, False)).isfinite().all():
        return "unsure", 0.0, 0.0, 0.0
    ahead, behind, nearer = (at(distance, True) for distance in (1e-6, -1e-6, 1e-7))
    exists = max((ahead - behind).norm(), (ahead - nearer).norm()) < 1e-2 * ahead.norm()
    fits = ahead.max() < min(torch.finfo(x.dtype).max for x in leaves.values()) / 2
    spoiled = int(own.isfinite().logical_not().nonzero()[0])
    return "refutes" if exists and fits else "unsure", float(own[spoiled]), float(ahead[spoiled]), 0.0
