"""Which values a forward saves for its backward."""

from collections.abc import Collection, Sequence

from torch.fx import Node

from gradgauge.base import compat
from gradgauge.engines.symbols import Sizes
from gradgauge.joint.autograd import disk
from gradgauge.joint.ir.joint_graph import JointGraph
from gradgauge.joint.ir.to_fx import lower

_TRANSCENDENTAL = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "sigmoid", "erf"}


def _is_costly(node: Node) -> bool:
    """A CPU reads these from memory faster than it computes them again."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", None)
    return name in _TRANSCENDENTAL and node.meta["val"].device.type == "cpu"


def as_eager_saves(
    joint_graph: JointGraph, outputs: Sequence[int], gradients: Sequence[int], given: Collection[int]
) -> set[int]:
    """Whatever the forward computes and the backward reads. A view is cheaper to take again."""
    passed = [
        joint_graph.values[number] for number in joint_graph.ancestry(outputs, given) if number not in given
    ]
    computed = {
        n for value in passed if value.step and not value.base for n in value.step.results if n is not None
    }
    return joint_graph.ancestry(gradients, {*computed, *given}) & computed - set(given)


def fewest_bytes(
    joint_graph: JointGraph,
    outputs: Sequence[int],
    gradients: Sequence[int],
    given: Collection[int],
    tangents: Collection[int],
    sizes: Sizes,
) -> set[int]:
    """The minimum cut: for an engine that fuses, cheap ops are recomputed in place of being saved."""
    joint, numbers = joint_graph.cut([*outputs, *gradients], given)
    inputs = numbers[: len(joint.inputs)]
    names = [f"{'tangents' if number in tangents else 'primals'}_{n}" for n, number in enumerate(inputs)]
    if not set(inputs) & set(tangents):
        return as_eager_saves(joint_graph, outputs, gradients, given)
    key = ("cut", joint.digest, names, len(outputs))
    if (chosen := disk.read(*key)) is None:
        lowered = lower(joint, sizes, symbolic=True, names=names)
        with compat.faking(lowered.mode):
            nodes = compat.min_cut(lowered.graph, len(outputs), _is_costly)
        chosen = [lowered.numbers[name] for name in nodes if name in lowered.numbers]
        disk.write(*key, entry=chosen)
    owners = [joint_graph.values[numbers[n]].base or joint_graph.values[numbers[n]] for n in chosen]
    return {value.number for value in owners if value.step and value.number not in given}
