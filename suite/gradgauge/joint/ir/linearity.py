"""Whether a traced backward is linear in its cotangents, as one that runs in parts must be."""

import re
from collections.abc import Iterable

from gradgauge.joint.ir.joint_graph import JointGraph
from gradgauge.joint.ir.program import Instruction

# What code uses to clip, normalise or mask a gradient by its own values.
_NOT_LINEAR = re.compile(
    r"aten\.(clamp\w*|abs|sign|sgn|tanh|round|pow|a?m(in|ax)(imum)?|\w*_norm|norm|std|var|nan_to_num|[gl][te])\."
)


def nonlinear_step(
    graph: JointGraph, gradients: Iterable[int], cotangents: Iterable[int]
) -> Instruction | None:
    moving = set(cotangents)
    for number in sorted(graph.ancestry(gradients)):
        if (step := graph.values[number].step) and moving.intersection(step.reads):
            if _NOT_LINEAR.match(step.op):
                return step
            moving.add(number)
    return None
