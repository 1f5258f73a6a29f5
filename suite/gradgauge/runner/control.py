"""The control model. A fault that it shows too is one that the backend has on any model."""

from collections.abc import Mapping
from typing import Any

from gradgauge.results import Verdict
from gradgauge.runner.catalog.sources import ScenarioSource

CONTROL = ScenarioSource("control model", {"_target_": "gradgauge.scenarios.control.case"})


def symptom(probe: str, verdict: Verdict, evidence: Mapping[str, Any]) -> object:
    """What two models' faults must share to count as one."""
    # torch.compile's lack of a double backward is loud or silent, on one call or another, by the model.
    return verdict.is_fault if probe == "second_order" else (verdict, evidence.get("faulty_call"))
