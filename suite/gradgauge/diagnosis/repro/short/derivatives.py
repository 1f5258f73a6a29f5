"""Short forms of the calls that transform the function, or hold eager to finite differences."""

import re
from collections.abc import Sequence

from gradgauge.diagnosis.repro.short.statements import NoShortForm

_JVP = "torch.func.jvp({fn}, ({x},), (torch.ones_like({x}),))[1]"
# By the modes of a derivative, innermost first.
_CHECKS = {
    "R": ["torch.autograd.gradcheck({fn}, {x})"],
    "F": ["torch.autograd.gradcheck({fn}, {x}, check_forward_ad=True, check_backward_ad=False)"],
    "RR": ["torch.autograd.gradgradcheck({fn}, {x})"],
    "RF": ["torch.autograd.gradgradcheck({fn}, {x}, check_fwd_over_rev=True)"],
    "FR": [
        "tangent = torch.rand_like({x})",
        "torch.autograd.gradcheck(lambda {x}: torch.func.jvp({fn}, ({x},), (tangent,))[1], {x})",
    ],
    "FF": [
        f"slope = lambda {{x}}: {_JVP}",
        "second = torch.func.jvp(slope, ({x},), (torch.ones_like({x}),))[1]",
        "torch.testing.assert_close(second, (slope({x} + 1e-6) - slope({x} - 1e-6)) / 2e-6)",
    ],
    "at the point": [
        "at_point = torch.autograd.functional.hessian(lambda {x}: {call}.sum(), {x})",
        "nearby = torch.autograd.functional.hessian(lambda {x}: {call}.sum(), {x} + 1e-6)",
        "torch.testing.assert_close(at_point, nearby, rtol=1e-2, atol=1e-2)",
    ],
}


def check_of_eager(modes: str, model: str, arguments: str, leaf: str) -> list[str]:
    """A weight is moved in place, so the function need not take it."""
    if modes not in _CHECKS:
        raise NoShortForm(modes)
    call = f"{model}({arguments})"
    function = model if arguments == leaf else f"lambda {leaf if leaf.isidentifier() else '_'}: {call}"
    return [line.format(fn=function, x=leaf, call=call) for line in _CHECKS[modes]]


def transformed(source: str, model: str) -> tuple[str, Sequence[str]]:
    """The transform of `model` as an expression, and the arguments that it takes."""
    match = re.search(r"return (\w+)\(flat, (\[.*?\]), \[('\w+')\], \{\}, (dual=\w+|dims=\(\))\)", source)
    if match is None:
        raise NoShortForm("a transform in several tensors")
    names = re.findall(r"\w+", match[2])
    moved, given = match[3].strip("'"), ", ".join(names)
    if match[1] == "PerSampleGradients":
        gradient = f"torch.func.grad(lambda {given}: {model}({given}).square().sum(), {names.index(moved)})"
        batches = [f"torch.stack([{x}, {x} * 2, {x} * 3])" if x == moved else x for x in names]
        return f"torch.vmap({gradient}, {tuple(0 if x == moved else None for x in names)})", batches
    if match[4] != "dual=True":
        return f"lambda {given}: " + _JVP.format(fn=f"lambda {moved}: {model}({given})", x=moved), names
    dual = f"forward_ad.make_dual({moved}, torch.ones_like({moved}))"
    call = f"{model}({', '.join(dual if name == moved else name for name in names)})"
    return f"forward_ad.dual_level()(lambda {given}: forward_ad.unpack_dual({call}).tangent)", names
