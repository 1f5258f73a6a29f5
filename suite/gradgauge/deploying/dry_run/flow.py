"""Which nodes of an ATen graph a gradient passes through."""

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.fx import Node

from gradgauge.base.compat import leaves
from gradgauge.base.objects.pytree import is_inexact
from gradgauge.engines.ops import aten_ops

# They read a tensor, and their result does not depend on its values in any way that autograd follows.
_BLIND = aten_ops(
    *("detach", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like"),
    *("randn_like", "new_empty", "new_zeros", "new_ones", "new_full", "bernoulli"),
)


def _is_differentiable(node: Node) -> bool:
    if getattr(node.target, "overloadpacket", None) in _BLIND:
        return False
    values = (value for value in leaves(node.meta.get("val")) if isinstance(value, Tensor))
    return any(map(is_inexact, values))


def _spread(
    starts: Iterable[Node], step: Callable[[Node], Iterable[Node]], through: Callable[[Node], bool]
) -> set[Node]:
    found: set[Node] = set()
    waiting = list(starts)
    while waiting:
        node = waiting.pop()
        if node not in found and _is_differentiable(node) and through(node):
            found.add(node)
            waiting += step(node)
    return found


def downstream(starts: Iterable[Node]) -> set[Node]:
    return _spread(starts, lambda node: node.users, lambda _: True)


def upstream(ends: Iterable[Node], through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """What a gradient reaches from `ends`, if it can pass only the nodes that `through` allows."""
    return _spread(ends, lambda node: node.all_input_nodes, through)
