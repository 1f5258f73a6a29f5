"""Running asv on the asv.conf.json in the current folder."""

import hashlib
import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gradgauge.base.util import machine
from gradgauge.errors import UsageError
from gradgauge.history.archive import read_archive
from gradgauge.history.benchmarks import FAULT
from gradgauge.results import Results
from gradgauge.runner.catalog import known_faults, resolve_all

CONFIG = Path("asv.conf.json")


def read_config() -> dict[str, Any]:
    try:
        from asv import util
    except ImportError:
        raise UsageError('asv is not installed. Install it with: pip install "gradgauge[history]"') from None
    if not CONFIG.is_file():
        raise UsageError(f"There is no {CONFIG} here. Run this from the repository's root.")
    try:
        return util.load_json(str(CONFIG), js_comments=True)
    except util.UserError as error:
        raise UsageError(f"{error} Mend {CONFIG}.") from None


def asv(*arguments: str) -> int:
    return subprocess.run([sys.executable, "-m", "asv", *arguments], stdin=subprocess.DEVNULL).returncode


def selection(chosen: str) -> list[str]:
    """asv's arguments for `known_faults`, or for lists of patterns under `selections` in the config."""
    known = {"known_faults": [rf"^({'|'.join(known_faults())})\.\w+\.{FAULT}"]}
    known |= read_config().get("selections", {})
    return [
        f"--bench={pattern}" for each in resolve_all("selection", chosen, known) for pattern in known[each]
    ]


def register_machine(name: str | None = None) -> str:
    """Describe this machine to asv, by default under a name that tells its hardware and not its host."""
    from asv.machine import Machine, MachineCollection

    facts = {**Machine.get_defaults(), "os": platform.system(), "num_cpu": str(len(machine.cores()))}
    # Only asv knows a Mac's processor by name, and only we read the family and model.
    model = hashlib.sha256(f"{facts['cpu']}{machine.processor()}".encode()).hexdigest()[:4]
    facts["machine"] = name or f"{facts['arch']}-{facts['num_cpu']}core-{model}"
    MachineCollection.save(facts["machine"], facts)
    return facts["machine"]


def run_working_tree(arguments: Sequence[str]) -> tuple[int, Results]:
    """asv's exit status and the verdicts, under this Python. Nothing is added to the history."""
    config = read_config()
    with tempfile.TemporaryDirectory(prefix="gradgauge-") as folder:
        results, scratch = Path(folder, "results"), Path(folder, CONFIG.name)
        paths = {"repo": config["repo"], "benchmark_dir": config.get("benchmark_dir", "benchmarks")}
        moved = {key: str(Path(path).resolve()) for key, path in paths.items()}
        own = {
            "version": 1,
            "branches": ["HEAD"],  # the checkout of a pull request has no `main`
            "environment_type": "existing",
            "launch_method": "forkserver",
            "results_dir": str(results),
        }
        scratch.write_text(json.dumps({**moved, **own}))
        status = asv(
            "run",
            f"--config={scratch}",
            f"--machine={register_machine()}",
            "--set-commit-hash=HEAD",  # without one, asv saves nothing
            "--show-stderr",
            *arguments,
        )
        runs = read_archive(results) if (results / "benchmarks.json").exists() else []
    cells = tuple(cell for run in runs for cell in run.cells)
    return status, Results({"torch": version("torch"), "device": "cpu"}, cells)
