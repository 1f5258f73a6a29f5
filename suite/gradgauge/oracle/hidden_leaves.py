"""The safety net under the object walk: autograd itself tells which leaves the walk has missed."""

from dataclasses import replace

from gradgauge.case.prepared import PreparedCase
from gradgauge.oracle.reference import Reference
from gradgauge.steps.call import Call


def with_hidden_leaves(prepared: PreparedCase) -> PreparedCase:
    """The case with a name for each such leaf, so that it is judged like any other."""
    reference, look = Reference(prepared), Call("first look")
    interpreter = reference.interpreter()
    if not (strays := interpreter.run(look).strays):
        return prepared
    # A leaf that the function makes for itself is a new one on each call.
    lasting = [key for key in interpreter.run(look).strays if key in strays]
    shared = [key for key in reference.interpreter().run(look).strays if key in strays] if lasting else []
    hidden = {
        f"an unnamed leaf {n} of shape {list(strays[key].shape)}": strays[key]
        for n, key in enumerate(shared, 1)
    }
    original = replace(prepared.original, hidden=hidden)
    leaves = {**prepared.leaves, **dict.fromkeys(hidden, True)}
    return replace(prepared, original=original, leaves=leaves, has_unjudged_leaf=len(shared) < len(lasting))
