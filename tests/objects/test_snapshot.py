import pytest
import torch

from gradgauge.base.objects.snapshot import Snapshot

X, Y, WEIGHT, TAGGED = torch.ones(4, 1).unbind()
TAGGED.scale = 2


@pytest.mark.parametrize("args", [(), (X,), (X, Y), (X, X), (X, WEIGHT), (TAGGED,), (X, 1), ([X],)])
@pytest.mark.parametrize("kwargs", [{}, {"y": Y}])
def test_a_call_is_found_alike_with_and_without_the_walk(args, kwargs):
    def found(explain):
        seen = Snapshot((args, kwargs), Snapshot([WEIGHT]), explain)
        assert seen.objects[0] is seen.holders[0] is seen.root
        assert seen.places == {id(thing): place for place, thing in enumerate(seen.objects)}
        things = [list(map(id, some)) for some in (seen.tensors, seen.objects[1:], seen.holders[1:])]
        return seen.tokens, seen.paths, seen.holder_paths, things

    assert found(explain=False) == found(explain=True)
