"""Programs a second in a hunt, against the same programs compiled and run once in a bare loop.

python benchmarks/claims/hunting.py
"""

import argparse
import logging
import time
import warnings
from contextlib import suppress
from typing import Any

import torch

from gradgauge.diagnosis.hunting.hunt import PROBES
from gradgauge.diagnosis.hunting.programs import Program, opinfo_templates
from gradgauge.diagnosis.hunting.trials import Trials
from gradgauge.runner.in_process import InProcess
from gradgauge.runner.specs import BackendSpec


def run_once(program: Program) -> None:
    names: dict[str, Any] = {"__name__": __name__}
    exec(program.source(), names)
    model, inputs = names["case"]()
    torch.compiler.reset()
    with suppress(Exception):  # eager refuses some programs, and the compiler others
        results = torch.compile(model, backend="aot_eager")(*inputs)
        sum(each.sum() for each in (results if isinstance(results, tuple) else [results])).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=100)
    programs = parser.parse_args().programs
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # A hunt leaves out the probes that aot_eager fails on any model.
    probes = [probe for probe in PROBES if probe not in ("second_order", "forward_mode")]
    trials = Trials(BackendSpec.named("aot_eager"), 0, probes, opinfo_templates())
    bare = hunted = 0.0
    for number in range(-3, programs):  # the first three pay for imports
        program, probe = trials.trial(number)
        start = time.process_time()
        run_once(program)
        between = time.process_time()
        trials.judge(program, probe, InProcess())
        if number >= 0:
            bare, hunted = bare + between - start, hunted + time.process_time() - between
    print(f"Programs a second: {programs / hunted:.2f} judged, and {programs / bare:.2f} in the bare loop.")
    print(f"Ratio: {bare / hunted:.2f}. It leaves out the shrinking of new faults.")


if __name__ == "__main__":
    main()
