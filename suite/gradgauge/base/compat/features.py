"""Turning off a feature on a release of torch that breaks one of its contracts.

The contracts in `contracts/` state what gradgauge assumes of torch. On a release where they are not known to
hold they run once, in another process, and the outcome is kept for that build of torch.
"""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from gradgauge.base.compat.names import missing_names
from gradgauge.base.util.files import replace_file
from gradgauge.errors import Unsupported

RECORDED = ("2.8.0", "2.11.0", "2.13.0", "2.15.0", "2.16.0")
"""The releases under which every contract holds. `make contracts TORCH=2.N` tries another."""

FEATURES = {
    "check": "Judging gradients",
    "aliasing": "The aliasing probe",
    "consistency": "The consistency probe",
    "repro": "Shrinking a fault",
    "watch": "gradgauge watch",
    "partition": "The dry run",
    "compile": "gradgauge.compile",
    "hybrid": "The hybrid route",
    "inductor_engine": "The inductor engine",
    "onnxruntime_engine": "The onnxruntime engine",
    "aot_inductor": "Exporting a .pt2 file",
    "dynamo": "Every torch.compile backend",
    "cudagraphs": "Every backend with Inductor's CUDA graphs",
    "compiled_autograd": "The backend compiled_autograd",
    "precompile": "The backend precompile",
    "torchscript": "Every TorchScript backend",
    "fusers": "Every fuser backend",
}
_PACKAGE = Path(__file__).parents[2]
# Such as TORCHDYNAMO_DISABLE and PYTHONOPTIMIZE. The outcome is kept, so it must describe the build alone.
_SETTINGS = ("TORCH", "PYTORCH", "PYTHONOPTIMIZE", "PYTHONWARNINGS")


def turned_off(*features: str) -> str | None:
    """Why one of these features cannot be used under this torch, with the remedy."""
    titles = {feature: FEATURES[feature] for feature in features}
    missing = tuple(missing_names())
    if torch.__version__.partition("+")[0] in RECORDED and not missing:
        return None
    for feature, title in titles.items():
        for breach in _breaches(missing):
            if feature in breach["features"]:
                return (
                    f"{title} is turned off, because torch {torch.__version__} breaks the contract "
                    f'"{breach["contract"]}" ({breach["error"]}). Upgrade gradgauge, or use another '
                    "release of torch."
                )
    return None


def require(*features: str) -> None:
    """Raise `Unsupported` unless these features can be used. Each calls this at its entry."""
    if reason := turned_off(*features):
        raise Unsupported(reason)


def features_of_engine(name: str) -> list[str]:
    """An engine of the user's own has no contracts."""
    return [feature for feature in FEATURES if feature == f"{name}_engine"]


@cache
def _breaches(missing: tuple[str, ...]) -> list[dict[str, Any]]:
    try:
        file = _outcome_file(missing)
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(file.with_suffix(".lock")).acquire()  # workers that start together share one run
    except (OSError, RuntimeError):  # no home, or one that cannot be written to
        return _run_contracts()
    with lock:
        with suppress(OSError, ValueError):
            return json.loads(file.read_bytes())
        found = _run_contracts()
        if not any(breach["was_killed"] for breach in found):  # that may be the machine's doing
            with suppress(OSError):
                replace_file(file, json.dumps(found).encode())
        return found


def _outcome_file(missing: tuple[str, ...]) -> Path:
    build = torch.__version__, torch.version.git_version, torch.__file__, sys.version, missing
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    digest = hashlib.sha256(repr((build, sources)).encode()).hexdigest()[:16]
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gradgauge")
    root = Path(os.environ.get("GRADGAUGE_CACHE_DIR") or shared).expanduser()
    return root / "contracts" / f"{torch.__version__}-{digest}.json"


def _run_contracts() -> list[dict[str, Any]]:
    print(f"gradgauge: trying torch {torch.__version__} against its contracts, once.", file=sys.stderr)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-m", "gradgauge.base.compat.contracts", "--json"]
    run = subprocess.run(
        command, cwd=_PACKAGE.parent, env=environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    try:
        return json.loads(run.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        last = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unsupported(
            f"The contracts with torch {torch.__version__} could not run ({last or run.returncode}). "
            "Run `python -m gradgauge.base.compat.contracts` to see why."
        ) from None
