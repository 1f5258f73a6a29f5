"""Short forms of the calls that transform the function, or hold eager to finite differences."""

import re
from collections.abc import Sequence

from gradgauge.repro.short.statements import NoShortForm

_JVP = "torch.func.jvp({fn}, ({x},), (torch.ones_like({x}),))[1]"
# By the modes of a derivative, innermost first.
_CHECKS = {
    "R": ["torch.autograd.gradcheck({fn}, {x})"],
    "F": ["torch.autograd.gradcheck({fn}, {x}, check_forward_ad=True, check_backward_ad=False)"],
    "RR": ["torch.autograd.gradgradcheck({fn}, {x})"],
    "RF": ["torch.autograd.gradgradcheck({fn}, {x}, check_fwd_over_rev=True)"],
    "FR": [f"torch.autograd.gradcheck(lambda {{x}}: {_JVP}, {{x}})"],
    "FF": [
        "forward = torch.func.jacfwd(torch.func.jacfwd({fn}))({x})",
        "reverse = torch.func.jacrev(torch.func.jacrev({fn}))({x})",
        "torch.testing.assert_close(forward, reverse)",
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
        return f"torch.vmap({gradient})", [f"torch.stack([{name}, {name}])" for name in names]
    if match[4] != "dual=True":
        return f"lambda {given}: " + _JVP.format(fn=f"lambda {moved}: {model}({given})", x=moved), names
    dual = f"forward_ad.make_dual({moved}, torch.ones_like({moved}))"
    call = f"{model}({', '.join(dual if name == moved else name for name in names)})"
    return f"forward_ad.dual_level()(lambda {given}: forward_ad.unpack_dual({call}).tangent)", names
