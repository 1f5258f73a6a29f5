"""Holding an exported file to eager, in a new process and at sizes that were not traced."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradgauge.api import check
from gradgauge.case import Case
from gradgauge.deploying.exporting.graph import Written
from gradgauge.deploying.exporting.trials import Tensors
from gradgauge.errors import UsageError
from gradgauge.results import Verdict


def judge(case: Case, others: Sequence[Tensors], written: Written, suffix: str) -> None:
    """Raise unless the file agrees with eager on the case, on new values, and on `others`."""
    load = written.load

    def opened(_: Any) -> Callable[..., Any]:
        run = load(path)
        return lambda *tensors: tuple(run(*(tensor.contiguous() for tensor in tensors)))

    # Given no further inputs, the probe would invent sizes that the file rightly rejects.
    case = replace(case, more_inputs=list(others) or [case.args])
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        (path := Path(folder, f"model{suffix}")).write_bytes(written.content)
        (cell,) = check(case, backends=opened, probes="reshape").cells
    # A function that takes no derivative leaves the judge only its results, which is all that there is here.
    has_only_results = (
        cell.verdict is Verdict.INCONCLUSIVE and cell.call_seconds and not cell.evidence.get("left_out")
    )
    if not (cell.verdict is Verdict.OK or has_only_results):
        raise UsageError(
            f"Nothing was exported, because the file's verdict is {cell.verdict}. {cell.detail} "
            "Export to another format, or look into the model with `gradgauge check`."
        )
