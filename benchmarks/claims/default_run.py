"""The default run's time from cold caches, against that of an earlier commit.

    python benchmarks/claims/default_run.py REVISION

Run it in the repository, on a quiet machine. Both versions use this Python's torch, one after the other.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradgauge import load_results

_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "GRADGAUGE_CACHE_DIR", "TMPDIR")


def install(revision: str, folder: Path) -> Path:
    source, packages = folder / "source", folder / "packages"
    subprocess.run(["git", "clone", "--quiet", ".", source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "--quiet", revision], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(packages)]
    subprocess.run([*pip, source], check=True)
    return packages


def seconds_of(revision: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        variables = {"PYTHONPATH": str(install(revision, folder))}
        for cache in _CACHES:  # Inductor keeps its precompiled headers under TMPDIR
            variables[cache] = tempfile.mkdtemp(dir=folder)
        command = [sys.executable, "-m", "gradgauge", "run", "output=run"]
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - started
        results = load_results(folder / "run")
    print(f"{revision}: {seconds:.0f} s for {len(results.cells)} cells and {len(results.timings)} timings")
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    earlier, now = map(seconds_of, (parser.parse_args().revision, "HEAD"))
    print(f"HEAD takes {now / earlier:.2f} times as long.")
