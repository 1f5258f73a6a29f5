"""Judging what a backend showed against eager's answer.

A pass is cheap and a fault is dear: each replay runs only for tensors that are still in doubt.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradgauge.errors import Unfit
from gradgauge.oracle import own_forward
from gradgauge.oracle.allowance import Excess, TensorComparison, elements, has_nan
from gradgauge.oracle.basis import Basis
from gradgauge.oracle.finding import Fault, Finding, difference
from gradgauge.oracle.reference import Answer
from gradgauge.oracle.subgradients import excused_by_kinks
from gradgauge.results import TensorError, Verdict
from gradgauge.steps.derivatives import Forward
from gradgauge.steps.interpreter import Interpreter
from gradgauge.steps.observation import Item, Observation, ValueKind

_REPLAYS_BEFORE_FLOAT64 = 2
_REPLAYS = 12
_REPEATS = 3
_LARGE = 1 << 22  # elements, from which replays are too dear to repeat for each cotangent


def judge(
    answer: Answer, seen: Observation, backend: Interpreter, basis: Basis, known: Sequence[Fault] = ()
) -> Finding:
    """`known` are faults of this call that were found before, and are passed over.

    Raises:
        Unfit: Eager fails this judgement itself, or cannot show what rounding explains.
    """
    eager, passed_over = answer.seen, {item for fault in known for item in fault.values}
    # After an error, what came before it is still judged: a silent fault outranks a loud one.
    items = [item for item in {**eager.values, **seen.values} if item in seen.values or not seen.error]
    items = [item for item in items if item.kind is not ValueKind.STATE or _is_telling(item, answer, seen)]
    items = [item for item in items if item not in passed_over]
    finding = Finding()
    if fault := next((each for each in _flag_faults(eager, seen) if each not in known), None):
        return Finding(fault)
    # Other draws usually show in the outputs, which spares the replays of every gradient.
    outputs = [item for item in items if item.kind is ValueKind.OUTPUT]
    finding.fault = _compare(answer, seen, outputs, Finding()) if answer.is_random else None
    finding.fault = finding.fault or _compare(answer, seen, items, finding, basis)
    if finding.fault and answer.is_random and own_forward.draws_differ(answer, seen):
        finding = Finding(other_draws=True)
        certain = [item for item in items if item not in answer.random_items]
        finding.fault = _compare(answer, seen, certain, finding, basis)
        if not (finding.fault or seen.error):
            finding.fault = own_forward.check(answer, seen, backend, finding, basis)
    if answer.refusal:
        finding.notes.append(
            f"Under coarser rounding eager raised {answer.refusal}. "
            "So only its arguments and weights were rounded."
        )
    return finding


def _is_telling(state: Item, answer: Answer, seen: Observation) -> bool:
    """A weight that both sides stepped only repeats its gradient. `Case.reference` need keep no state."""
    asks_plain = any(isinstance(step, Forward) and step.asks_plain_function for step in answer.call.steps)
    is_stepped = state.leaf in answer.seen.stepped & seen.stepped
    return state in answer.seen.values and not (is_stepped or asks_plain)


def _flag_faults(eager: Observation, seen: Observation) -> Iterator[Fault]:
    for item, wanted in eager.requires_grad.items():
        if wanted and seen.requires_grad.get(item) is False:
            yield Fault(Verdict.DROPPED, item, f"{item.label} does not require grad, where eager's does")
        elif not wanted and seen.requires_grad.get(item):
            yield Fault(Verdict.SPURIOUS, item, f"{item.label} requires grad, where eager's does not")


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        shape = "nested" if value.is_nested else f"shape {list(value.shape)}"
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of {shape}"
    return "missing" if value is None else repr(value)


def _as_tensors(item: Item, wanted: Any, got: Any) -> tuple[Any, Any]:
    if item.kind is ValueKind.GRADIENT and (wanted is None) != (got is None):  # None and zeros mean the same
        zeros = torch.zeros_like(got if wanted is None else wanted)
        return (zeros, got) if wanted is None else (wanted, zeros)
    if isinstance(wanted, int | float) and isinstance(got, Tensor) and got.numel() == 1:
        got = got.item()  # tracing returns a size as a tensor
    if isinstance(wanted, float) and isinstance(got, float):
        return torch.tensor(wanted, dtype=torch.float64), torch.tensor(got, dtype=torch.float64)
    return wanted, got


def _compare(
    answer: Answer, seen: Observation, items: Sequence[Item], finding: Finding, basis: Basis | None = None
) -> Fault | None:
    if idle := [item for item in items if _is_zeros_for_none(item, answer.seen, seen)]:
        finding.notes.append(
            f"Eager gives None and the backend zeros, or the reverse, as {idle[0].label}. "
            "An optimiser with weight decay or momentum would tell them apart."
        )
    pairs = {item: _as_tensors(item, answer.seen.values.get(item), seen.values.get(item)) for item in items}
    is_large = sum(wanted.numel() for wanted, _ in pairs.values() if isinstance(wanted, Tensor)) > _LARGE
    comparisons: dict[Item, TensorComparison] = {}
    for item, (wanted, got) in pairs.items():
        if _form(wanted) != _form(got):
            if not (isinstance(wanted, int | float) and isinstance(got, int | float) and wanted == got):
                verdict = (
                    Verdict.DROPPED if got is None and answer.seen.requires_grad.get(item) else Verdict.WRONG
                )
                sentence = f"{item.label} is {_form(got)}, where eager's is {_form(wanted)}"
                return Fault(verdict, item, sentence, (item,))
        elif isinstance(wanted, Tensor) and wanted.numel():
            if item.kind is ValueKind.GRADIENT:
                _note_nans(item, wanted, finding)
            comparisons[item] = TensorComparison(
                wanted,
                got,
                is_gradient=item.kind is ValueKind.GRADIENT,
                among_millions=is_large,
                autocast=answer.call.autocast and getattr(torch, answer.call.autocast[1]),
            )
            comparisons[item].recall(answer.spreads.pop(item, None))

    excesses = _settle(answer, comparisons, finding, is_large)
    if is_large:
        answer.spreads.update({item: each.spread for item, each in comparisons.items() if each.spread})
    for item, excess in excesses.items():
        if 0 < excess.allowance < math.inf and (item.kind is not ValueKind.STATE or excess.error):
            finding.tensors.append(TensorError(item.label, excess.error, excess.allowance))
    faulty = [item for item, excess in excesses.items() if excess.ratio > 1]
    if not faulty:
        if basis and not seen.error:
            finding.gradients += basis.assess(answer, _derivatives(answer, comparisons, basis))
        return None
    # A wrong output explains its wrong gradients, so it is the one to name.
    item = max(
        (item for item in faulty if item.kind is faulty[0].kind), key=lambda item: excesses[item].ratio
    )
    is_missing, is_extra = (side.values.get(item) is None for side in (seen, answer.seen))
    fault = difference(item, pairs[item][0], comparisons[item], excesses[item], is_missing, is_extra)
    fault = replace(fault, values=tuple(faulty))
    # A wrong backward spoils the gradients of all earlier layers, so the last is nearest to the cause.
    named = (each.leaf for each in faulty if each.kind is item.kind is ValueKind.GRADIENT)
    leaves = [leaf for leaf in named if leaf and leaf not in answer.interpreter.prepared.arguments]
    if leaves and leaves[-1] != item.leaf:
        return replace(fault, sentence=f"{fault.sentence}; the last wrong gradient is for {leaves[-1]}")
    return fault


def _require_repeatable(answer: Answer, doubtful: dict[Item, TensorComparison]) -> None:
    """An op may read unwritten memory in plain eager alone, so that no replay under a mode shows it."""
    for _ in range(_REPEATS):
        again = answer.replay(answer.variation).values
        for item, comparison in doubtful.items():
            if isinstance(value := again.get(item), Tensor) and comparison.rejects(value):
                raise Unfit(
                    f"eager gives other values for {item.label} each time, far beyond rounding. "
                    "Look for an op that reads unwritten memory, or for state outside the model"
                )
    # Such memory may hold the same values each time.
    for item, value in answer.with_unwritten_memory_as_nan().values.items():
        if item in doubtful and isinstance(value, Tensor) and _nans(value) > _nans(doubtful[item].eager):
            raise Unfit(
                f"eager computes {item.label} from unwritten memory. "
                "Look for a torch.empty that is read, or an op with an invalid argument"
            )


def _nans(tensor: Tensor) -> int:
    return int(elements(tensor).isnan().sum())


def _derivatives(
    answer: Answer, comparisons: dict[Item, TensorComparison], basis: Basis
) -> dict[Item, TensorComparison]:
    """The gradients; or for a function that returns derivatives and offers no others, its results."""
    kind = ValueKind.GRADIENT
    # A frozen potential's energy requires grad, but in nothing that the caller holds.
    offers_others = answer.seen.differentiable and answer.interpreter.prepared.targets
    if not (offers_others or any(i.kind is kind for i in comparisons)):
        kind = ValueKind.OUTPUT if not basis.smallest and answer.differentiates_itself else kind
    return {item: each for item, each in comparisons.items() if item.kind is kind and not each.is_discrete}


def _is_zeros_for_none(item: Item, eager: Observation, seen: Observation) -> bool:
    values = [each for each in (eager.values.get(item), seen.values.get(item)) if each is not None]
    return (
        bool(item.kind is ValueKind.GRADIENT and item.leaf)
        and len(values) == 1
        and not elements(values[0]).any()
    )


def _note_nans(item: Item, wanted: Tensor, finding: Finding) -> None:
    if has_nan(elements(wanted)):
        finding.notes.append(f"Eager gives NaN in {item.label}; those values are not judged.")


def _settle(
    answer: Answer, comparisons: dict[Item, TensorComparison], finding: Finding, is_large: bool
) -> dict[Item, Excess]:
    excesses = {item: comparison.excess() for item, comparison in comparisons.items()}

    def in_doubt() -> list[Item]:
        return [item for item, excess in excesses.items() if excess.ratio > 1]

    def learn(
        spread: Callable[[TensorComparison, Tensor | None], None], replayed: Observation | None
    ) -> None:
        # A tensor that is in no doubt now may be on the next call, which should not need a replay for it.
        untaught = [
            item for item, each in comparisons.items() if item.kind is ValueKind.GRADIENT and not each.spread
        ]
        for item in dict.fromkeys((*in_doubt(), *(untaught if is_large else ()))):
            value = replayed.values.get(item) if replayed else None
            spread(
                comparisons[item], torch.tensor(value, dtype=torch.float64) if type(value) is float else value
            )
            excesses[item] = comparisons[item].excess()

    measured: set[Item] = set()
    for sample in range(_REPLAYS):
        if in_doubt() and sample == _REPLAYS_BEFORE_FLOAT64:
            learn(TensorComparison.add_exact, answer.in_float64())
        if not in_doubt():
            break
        learn(TensorComparison.add_rounding, replayed := answer.coarsely_rounded(sample))
        measured.update(replayed.values if replayed.error else comparisons)
        del replayed  # or two would be held at once
    if unmeasured := [item for item in in_doubt() if item not in measured]:
        raise Unfit(
            f"{unmeasured[0].label} differs from eager's, but that may be rounding. Under any other "
            f"rounding, eager raised {answer.refusal}. Loosen that check, or turn it off"
        )
    if in_doubt() and all(comparisons[item].has_no_size for item in in_doubt()):
        learn(TensorComparison.add_rounding, answer.inexactly_cancelled())
    if in_doubt():  # before the kinks, for which eager's scatter could pass
        _require_repeatable(answer, {item: comparisons[item] for item in in_doubt()})

    finding.suspects = [
        item
        for item, comparison in comparisons.items()
        if item.kind is ValueKind.GRADIENT and comparison.spread and comparison.is_suspect()
    ]

    def may_kink(item: Item) -> bool:
        is_index = comparisons[item].eager.dtype == torch.int64
        return item.kind is ValueKind.GRADIENT or (
            item.kind is ValueKind.OUTPUT and (is_index or answer.differentiates_itself)
        )

    if in_doubt() and all(map(may_kink, in_doubt())):
        excused = excused_by_kinks(
            answer, {item: comparisons[item] for item in comparisons if may_kink(item)}
        )
        for item in in_doubt() if excused else ():
            excesses[item] = comparisons[item].excess(excused[item])
        if not in_doubt():
            finding.notes.append("At a kink the backend takes another valid subgradient than eager.")
    return excesses
