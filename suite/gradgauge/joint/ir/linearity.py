"""Whether a traced backward is linear in its cotangents, as one that runs in parts must be."""

import re
from collections.abc import Collection, Iterable

from gradgauge.joint.ir.joint_graph import JointGraph
from gradgauge.joint.ir.lines import SourceLine
from gradgauge.joint.ir.program import Ref

# What code uses to clip, normalise or mask a gradient by its own values.
_NOT_LINEAR = re.compile(
    r"aten\.(clamp\w*|abs|sign|sgn|copysign|tanh|sigmoid|erf|atan|asinh|relu|hardtanh|\w+shrink|round|floor|ceil"
    r"|trunc|pow|r?sqrt|exp\w{0,2}|log\w{0,2}|reciprocal|[af]?m(in|ax)(imum)?|\w*_norm|(re)?norm|std\w*|var\w*"
    r"|nan_to_num|topk|sort|kthvalue|\w*median|_softmax|[gl][te]|eq|ne|is(nan|inf))\."
)
_ONLY_SHAPED_LIKE = re.compile(r"aten\.((ones|full|randn?)_like|new_(ones|full))\.")
_ZERO = re.compile(r"aten\.(new_)?zeros")
_PRODUCTS = re.compile(r"aten\.(mul|b?mm|dot|mv)\.")
_CONSTANT = "a constant term"  # it may join the gradient far from where it was made

Steps = dict[SourceLine | str | None, SourceLine | None]


def nonlinear_steps(graph: JointGraph, gradients: Collection[int], cotangents: Iterable[int]) -> Steps:
    """Two graphs that have the same key may each hold a part of one step."""
    moving, found = set(cotangents), Steps()
    for number in sorted(graph.ancestry(gradients)):
        if (step := graph.values[number].step) is None:
            continue
        if _ZERO.match(step.op) or (moving.intersection(step.reads) and not _ONLY_SHAPED_LIKE.match(step.op)):
            moving.add(number)
            moves = [arg.number in moving if isinstance(arg, Ref) else arg == 0 for arg in step.args[:2]]
            is_square = _PRODUCTS.match(step.op) and len(step.reads) == 2 and all(moves)
            if _NOT_LINEAR.match(step.op) or is_square or (step.op.startswith("aten.div.") and moves[1]):
                found[step.line] = step.line
            elif step.op.startswith(("aten.add.", "aten.sub.")) and not all(moves):
                found[_CONSTANT] = step.line
        elif number in gradients:  # the same for any cotangent, as that of an auxiliary loss
            found[_CONSTANT] = step.line
    return found
