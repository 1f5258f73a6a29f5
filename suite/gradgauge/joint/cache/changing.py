"""Which Python values are left out of the guards, and what makes that safe.

A value that keeps changing gets a stand-in while the function is traced. A number's stand-in becomes an
input of the graph. Any other stops the trace when it is read, and that value is then guarded for good. So
a value goes unguarded only if the traced code has run without it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from io import IOBase
from queue import Queue, SimpleQueue
from typing import Any

from gradgauge.base.objects.snapshot import is_number, name_of
from gradgauge.joint.call import CallInputs, argument_name
from gradgauge.joint.capture.observing import unguardable
from gradgauge.joint.ir.lines import first_line, refusal

STATE, ARGUMENTS = 0, 1
_CONSUMED = (Iterator, IOBase, Queue, SimpleQueue)


class Changing:
    """`names` are those of the state's and the arguments' slots. `allowed` are unguarded objects, by id."""

    def __init__(self, assumed_constant: Collection[str]) -> None:
        self._assumed_constant = assumed_constant
        self.names: list[frozenset[str]] = [frozenset(), frozenset()]
        self.allowed: dict[int, Any] = {}
        self._read: list[set[str]] = [set(), set()]

    def add(self, side: int, names: Iterable[str]) -> bool:
        """False if none of them is new."""
        new = set(names) - self._read[side] - self.names[side] - {""}
        self.names[side] |= new
        return bool(new)

    def stood_in_for(self, call: CallInputs, unguarded: bool) -> list[Any]:
        """What the function does not get to see in the slots, and with `unguarded` elsewhere too."""
        others = [x for x, _ in (*call.state.unguarded, *call.arguments.unguarded) if unguarded]
        slots = [slot.value for slot in call.slots if not is_number(slot.value)]
        return [*slots, *(x for x in others if id(x) not in self.allowed and not _is_consumed(x))]

    def was_read(self, call: CallInputs, things: Sequence[Any], parameters: Sequence[str]) -> None:
        """Let the function see these objects from now on. It refuses those that cannot be guarded."""
        read, line = set(map(id, things)), first_line(call.state.root[0])
        for side, found in enumerate((call.state, call.arguments)):
            names = {slot.name for slot in found.slots if id(slot.value) in read}
            self._read[side] |= names
            self.names[side] -= names
            for thing, path in found.unguarded:
                if id(thing) in read:
                    name = argument_name(name_of(path), parameters) if side == ARGUMENTS else name_of(path)
                    use = f"uses {name or 'an object'} (a {type(thing).__name__})"
                    if _is_consumed(thing):
                        cause = f"it {use}, whose every use has an effect of its own"
                        raise refusal(cause, "Move that step out of the compiled function", line)
                    if name not in self._assumed_constant:
                        raise unguardable(use, name, line)
                    self.allowed[id(thing)] = thing


def _is_consumed(thing: Any) -> bool:
    """DDP's reducer is among them: it must hear of each forward."""
    return isinstance(thing, _CONSUMED) or type(thing).__name__ == "Reducer"
