"""Verdicts as numbers, since asv knows only that lower is better and takes NaN for a skip."""

from gradgauge.results import Verdict

# Ten at most, or neighbours would differ by less than the factor of 1.1 at which asv flags a change.
_FROM_BEST_TO_WORST = (
    Verdict.OK,
    Verdict.UNAVAILABLE,
    Verdict.INCONCLUSIVE,
    Verdict.NOT_COMPILED,
    Verdict.ERROR,
    Verdict.TIMEOUT,
    Verdict.CRASH,
    Verdict.SPURIOUS,
    Verdict.DROPPED,
    Verdict.WRONG,
)
LEGEND = ", ".join(f"{number} {verdict}" for number, verdict in enumerate(_FROM_BEST_TO_WORST))


def fault_number(verdict: Verdict) -> int:
    return _FROM_BEST_TO_WORST.index(verdict)


def verdict_of(number: float) -> Verdict:
    return _FROM_BEST_TO_WORST[int(number)]
