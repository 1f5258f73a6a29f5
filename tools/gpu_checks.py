"""Everything that needs a GPU, the most valuable first, within a time limit. Start it with `make gpu`.

Each cell, timing and test is stored as it ends, and the next call does only what is missing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from resumable_tests import outcomes

from gradgauge.util import machine
from gradgauge.util.files import replace_file

ROOT = Path(__file__).parents[1]
UNFINISHED = 3  # the exit status that asks for another call
# Well inside one call, so that a cell or test that hangs is recorded and does not block every later call.
LONGEST_CHECK = 240


def steps(device: str, folder: Path, name: str, overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each step's arguments to Python."""
    workers = min(8, len(machine.cores()))
    matrix = ["-m", "gradgauge", "run", f"device={device}", f"output={folder}", "resume=true"]
    matrix += [f"workers={workers}", f"threads={min(2, len(machine.cores()) // workers)}"]
    matrix += [f"timeout={LONGEST_CHECK}"]
    # Only the files that hold one: others import packages, such as a browser's, that the machine may lack.
    files = [str(file) for file in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in file.read_text()]
    tests = ["-m", "pytest", "--quiet", "-m", "cuda", f"--numprocesses={min(4, workers)}", *files]
    tests += ["-p", "resumable_tests", f"--outcomes={folder / 'tests.jsonl'}", f"--longest={LONGEST_CHECK}"]
    record = [f"expected={folder / name}.yaml", "record=true"]
    return {
        "forces": [*matrix, "scenario=forces", *overrides, "timing=false"],
        "tests": tests,
        "verdicts": [*matrix, *overrides, "timing=false"],
        "timings": [*matrix, *record, *overrides],
    }


def run_until(deadline: float, arguments: Sequence[str]) -> int | None:
    """The exit status, or None if the time ran out."""
    path = os.pathsep.join(filter(None, (str(ROOT / "tools"), os.environ.get("PYTHONPATH"))))
    with subprocess.Popen([sys.executable, *arguments], env={**os.environ, "PYTHONPATH": path}) as process:
        with suppress(subprocess.TimeoutExpired):
            return process.wait(deadline - time.monotonic())
        process.send_signal(signal.SIGINT)  # both programs then end their workers
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--seconds", required=True, type=float)
    given, overrides = parser.parse_known_args()
    deadline = time.monotonic() + given.seconds
    kind = given.device.strip().lower().partition(":")[0]
    if kind not in ("cpu", "cuda"):
        parser.error(f"DEVICE cannot be {given.device!r}. Choose from: cuda, cuda:N, cpu.")
    name = f"torch-{'.'.join(version('torch').split('.')[:2])}-{kind}"
    folder = given.output.expanduser().resolve() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"Cannot write {folder}: {error.strerror}. Name another folder with OUT=.")

    progress = folder / "steps.json"
    finished = json.loads(progress.read_text()) if progress.exists() else {}
    statuses = []
    for step, arguments in steps(given.device, folder, name, overrides).items():
        if finished.get(step, {}).get("overrides") != overrides:
            print(f"== {step}", flush=True)
            status = run_until(deadline, arguments) if time.monotonic() < deadline else None
            if status is None or status < 0:
                print(f"Stopped during `{step}`. Call it again with OUT={given.output} to go on.")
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
    print(f"Finished. CUDA tests: {counts}. Every result is in {folder}.")
    if kind == "cuda" and not overrides:
        shutil.copy(folder / "results.json", ROOT / "results" / f"{name}.json")
        shutil.copy(folder / f"{name}.yaml", ROOT / "configs" / "verdicts")
        print(f"Ready to commit: results/{name}.json and configs/verdicts/{name}.yaml")
    return int(any(statuses) or "failed" in tested)


if __name__ == "__main__":
    sys.exit(main())
