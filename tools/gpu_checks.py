"""Everything that needs a GPU, the most valuable first, within a time limit. Start it with `make gpu`.

All that it has found lies in one archive, from which the next call goes on.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import gpu_archive
from resumable_tests import outcomes

from gradgauge.base.util import machine
from gradgauge.base.util.files import replace_file

ROOT = Path(__file__).parents[1]
UNFINISHED = 3  # the exit status that asks for another call
# Well inside one call, so that a cell or test that hangs is recorded and does not block every later call.
LONGEST_CHECK = 240
SECONDS_BETWEEN_SAVES = 15
LARGE = ("size=large", "probe=first_order", "timing_seconds=0.15")
VARIANTS = "variant=one_key,distinct_boxes,function"
FASTEST = "inductor,inductor_cudagraphs,make_fx_cudagraphs,joint_inductor"
FIRST = "forces,per_sample_keyed,warmup_switch,custom_backward"
OTHERS = "pinn,laplacian,beam,force_training,frozen_forces,hessian,per_sample,finetune_head"
MATRIX_STEPS = {
    "first": (
        f"scenario={FIRST}",
        "backend=eager,fuser_legacy,fuser_nnc,aot_eager,inductor,joint_inductor",
        VARIANTS,
        *LARGE,
    ),
    "verdicts": ("timing=false",),
    "scenarios": (
        f"scenario={FIRST},{OTHERS}",
        f"backend={FASTEST},inductor_traced_autograd,make_fx_inductor",
        VARIANTS,
        *LARGE,
    ),
    "models": ("experiment=models", f"backend={FASTEST}", *LARGE),
    "known_faults": ("experiment=known_faults",),
}


def steps(device: str, folder: Path, name: str, overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each step's arguments to Python."""
    workers = min(16, len(machine.cores()))
    matrix = ["-m", "gradgauge", "run", f"device={device}", f"output={folder}", "resume=true"]
    matrix += [f"workers={workers}", "threads=1", f"timeout={LONGEST_CHECK}"]
    matrix += [f"expected={folder / name}.yaml", "record=true"]
    # Only the files that hold one: others import packages, such as a browser's, that the machine may lack.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
    tests = ["-m", "pytest", "--quiet", "-m", "cuda", f"--numprocesses={min(8, workers)}", *files]
    tests += ["-p", "resumable_tests", f"--outcomes={folder / 'tests.jsonl'}", f"--longest={LONGEST_CHECK}"]
    runs = {step: [*matrix, *keys] for step, keys in MATRIX_STEPS.items()}
    if overrides:
        return {"first": [*matrix, *overrides], "tests": tests}
    return {"first": runs.pop("first"), "tests": tests, **runs}


def run_until(deadline: float, arguments: Sequence[str], save: Callable[[], None]) -> int | None:
    """The exit status, or None if the time ran out. It saves as it goes, since the call may be killed."""
    path = os.pathsep.join(filter(None, (str(ROOT / "tools"), os.environ.get("PYTHONPATH"))))
    with subprocess.Popen([sys.executable, *arguments], env={**os.environ, "PYTHONPATH": path}) as process:
        while (left := deadline - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return process.wait(min(left, SECONDS_BETWEEN_SAVES))
            save()
        process.send_signal(signal.SIGINT)  # both programs then end their workers
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
    return None


def visit(
    plan: dict[str, list[str]], overrides: list[str], folder: Path, deadline: float, save: Callable[[], None]
) -> int:
    progress = folder / gpu_archive.STEPS
    finished = json.loads(progress.read_text()) if progress.exists() else {}
    statuses = []
    for step, arguments in plan.items():
        if finished.get(step, {}).get("overrides") != overrides:
            print(f"== {step}", flush=True)
            status = run_until(deadline, arguments, save) if time.monotonic() < deadline else None
            if status is None or status < 0:
                return UNFINISHED
            if status > 1 and step != "tests":  # a wrong call, which every later step would repeat
                return status
            if status > 1:
                statuses.append(status)
                continue
            finished[step] = {"status": status, "overrides": overrides}
            replace_file(progress, json.dumps(finished, indent=1).encode())
        statuses.append(finished[step]["status"])
    tested = list(outcomes(folder / "tests.jsonl").values())
    counts = ", ".join(f"{tested.count(outcome)} {outcome}" for outcome in ("passed", "failed", "skipped"))
    print(f"Finished. CUDA tests: {counts}.")
    return int(any(statuses) or "failed" in tested)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--seconds", required=True, type=float)
    parser.add_argument("--earlier", default="")
    given, overrides = parser.parse_known_args()
    deadline = time.monotonic() + given.seconds
    kind = given.device.strip().lower().partition(":")[0]
    if kind not in ("cpu", "cuda"):
        parser.error(f"DEVICE cannot be {given.device!r}. Choose from: cuda, cuda:N, cpu.")
    name = f"torch-{'.'.join(version('torch').split('.')[:2])}-{kind}"
    archive = given.output.expanduser().resolve() / f"{name}.zip"
    with tempfile.TemporaryDirectory() as scratch:
        save = partial(gpu_archive.pack, folder := Path(scratch), archive)
        if given.earlier or archive.exists():
            gpu_archive.unpack(Path(given.earlier or archive).expanduser(), folder)
        save()
        try:
            status = visit(steps(given.device, folder, name, overrides), overrides, folder, deadline, save)
        finally:
            save()
    cause = "The time ran out" if status == UNFINISHED else "Mend the error above"
    then = f"{cause}. Go on with: make gpu" if status > 1 else "Next: make gpu-results"
    print(f"{then} FROM={archive}")
    return status


if __name__ == "__main__":
    sys.exit(main())
