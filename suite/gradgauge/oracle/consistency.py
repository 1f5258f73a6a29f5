"""What finite differences said of eager's own derivatives, as a finding."""

import math

from gradgauge.oracle.basis import Basis
from gradgauge.oracle.finding import Fault, Finding
from gradgauge.results import Verdict
from gradgauge.steps.observation import Observation

_MOST_STOPS_NAMED = 6


def judge_slopes(seen: Observation, basis: Basis) -> Finding:
    finding = Finding()
    if stops := seen.stops:
        named = "; ".join(stops[:_MOST_STOPS_NAMED]) + "; and more" * (len(stops) > _MOST_STOPS_NAMED)
        finding.notes.append(
            f"A gradient is stopped or replaced on purpose, and was judged as such: {named}."
        )
    for item, slope in seen.slopes.items():
        if slope.outcome == "refutes":
            sentence = (
                f"{item.label} gives a slope of {slope.claimed:.6g}, "
                f"where finite differences give {slope.measured:.6g}"
            )
            if not math.isfinite(slope.claimed):
                sentence = (
                    f"{item.label} holds {slope.claimed}, though it tends to {slope.measured:.6g} in size"
                )
            if slope.known_ops:
                sentence += (
                    f"; that is a known fault of torch's {' or '.join(slope.known_ops)}, not the model's"
                )
            refuted = (*(finding.fault.values if finding.fault else ()), item)
            finding.fault = Fault(
                Verdict.WRONG if slope.claimed else Verdict.DROPPED,
                item,
                sentence,
                refuted,
                bool(slope.known_ops),
            )
        elif slope.outcome == "agrees":
            finding.gradients += 1
            basis.add(item.label, slope.room, "finite differences settle no closer")
        else:
            basis.unsure[item.label] = "finite differences do not settle there"
    return finding
