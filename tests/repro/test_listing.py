import ast

from gradgauge.diagnosis.repro.source.edits import edits
from gradgauge.diagnosis.repro.source.listing import Listing

_SOURCE = """\
import torch
from math import pi
torch.set_default_dtype(torch.float64)
def helper(x):
    return x * pi  # é
def spare(x):
    return x
@op.register_fake
def _(x):
    return x
def fn(x):
    for _ in range(8):
        y = helper(x) + "é".count("é")
        x = y
    return x
if __name__ == "__main__":
    spare(1)
"""


def test_pruning_keeps_what_is_named_and_what_has_effects():
    text = Listing.of(_SOURCE).pruned({"fn"}).text
    assert all(part in text for part in ("import pi", "set_default_dtype", "register_fake", "# é"))
    assert "spare" not in text
    assert "set_default_dtype" not in Listing.of(_SOURCE).pruned({"fn"}, effects=False).text


def test_every_edit_parses_and_lines_keep_their_origin():
    listing = Listing.of(_SOURCE, "model.py").pruned({"fn"})
    smaller = [listing.edited([edit]).without_passes() for edit in edits(listing)]
    for each in smaller:
        ast.parse(each.text)
        assert each.origins[-1] == "model.py:15"
    texts = "\n".join(each.text for each in smaller)
    assert "range(1)" in texts and "\n    y = helper(x) + " in texts and "y = helper(x)\n" in texts


def test_the_body_of_an_unwrapped_block_keeps_its_own_lines():
    listing = Listing(("if ready:", "    first()", "    second()"), ("a.py:1", "a.py:2", "a.py:3"))
    unwrapped = next(
        each for edit in edits(listing) if (each := listing.edited([edit])).lines == ("first()", "second()")
    )
    assert unwrapped.origins == ("a.py:2", "a.py:3")
