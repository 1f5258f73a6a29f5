"""What a verdict costs from cold caches, side by side with an earlier commit.

    python benchmarks/claims/check_time.py REVISION [readme] [distilbert] [default]

Run it in the repository, on a quiet machine. Both versions use this Python's torch, one after the other.
`distilbert` needs `transformers`, and downloads the model.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
MANUAL = (HERE.parents[1] / "docs" / "checking.md").read_text(encoding="utf-8")
# Inductor keeps its precompiled headers under TMPDIR.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "GRADGAUGE_CACHE_DIR", "TMPDIR")
_FIRST_STEP = "import torch, model; fn, args = model.case(); torch.compile(fn)(*args).sum().backward()"


@dataclass(frozen=True)
class Cost:
    """`memory` is the peak of all processes together, in GiB."""

    seconds: float
    processor: float
    memory: float
    first_answer: float | None
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, {self.processor:.0f} s of processor time, {self.memory:.2f} GiB"


def install(revision: str, folder: Path) -> Path:
    source, packages = folder / "source", folder / "packages"
    subprocess.run(["git", "clone", "--quiet", ".", source], check=True)
    subprocess.run(["git", "-C", source, "checkout", "--quiet", revision], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(packages)]
    subprocess.run([*pip, source], check=True)
    return packages


def _memory(process: psutil.Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_full_info().pss
    return total / 2**30


def cost(title: str, packages: Path, *words: str) -> Cost:
    with tempfile.TemporaryDirectory() as name:
        log, variables = Path(name, "log"), {cache: tempfile.mkdtemp(dir=name) for cache in _CACHES}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(packages), os.getenv("PYTHONPATH"))))
        Path(name, "model.py").write_text(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[0])
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        memory, first_answer = 0.0, None
        with log.open("wb") as output:
            command = [sys.executable, *words]
            process = psutil.Popen(
                command, cwd=name, env=os.environ | variables, stdout=output, stderr=output
            )
        while process.poll() is None:
            time.sleep(0.5)
            memory = max(memory, _memory(process))
            if first_answer is None and b"The first answer" in log.read_bytes():
                first_answer = time.perf_counter() - started
        after, printed = resource.getrusage(resource.RUSAGE_CHILDREN), log.read_text(errors="replace")
    assert process.returncode in (0, 1) and "Traceback" not in printed, printed
    processor = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    found = Cost(time.perf_counter() - started, processor, memory, first_answer, printed)
    steps = re.findall(r"^\[\d+/(\d+)\]", printed, re.MULTILINE)
    print(f"{title}: {found}{f', for {steps[0]} cells and timings' if steps else ''}", flush=True)
    return found


def both(title: str, versions: dict[str, Path], *words: str) -> Cost:
    then, now = (
        cost(f"{title}, {x}", packages, "-m", "gradgauge", *words) for x, packages in versions.items()
    )
    shares = now.seconds / then.seconds, now.processor / then.processor, now.memory / then.memory
    print(
        "  HEAD takes {:.2f} of the time, {:.2f} of the processor time and {:.2f} of the memory.".format(
            *shares
        )
    )
    return now


def readme(versions: dict[str, Path]) -> None:
    now = both("The README's model", versions, "check", "model.py", "--for", "training")
    plain = cost("torch.compile's first step", versions["HEAD"], "-c", _FIRST_STEP)
    assert now.first_answer
    share = now.first_answer / plain.seconds
    print(f"  The first answer comes after {now.first_answer:.0f} s, which is {share:.2f} times that.")


def distilbert(versions: dict[str, Path]) -> None:
    case = f"{HERE / 'pretrained.py'}:two_sentences"
    now = both("DistilBERT", versions, "check", case, "--for", "training", "--backend", "aot_eager")
    bare = cost("The bare loop", versions["HEAD"], str(HERE / "bare_loop.py"), case, "aot_eager")
    own = bare.processor - float(bare.printed.split()[-1])
    print(f"  Its calls and compiles take {own:.0f} s, and HEAD {now.processor / own:.2f} times that.")


def default(versions: dict[str, Path]) -> None:
    both("The default run", versions, "run", "output=run")


if __name__ == "__main__":
    works = {each.__name__: each for each in (readme, distilbert, default)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("works", nargs="*", default=list(works))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        installed = {x: install(x, Path(tempfile.mkdtemp(dir=folder))) for x in (arguments.revision, "HEAD")}
        for work in arguments.works:
            works[work](installed)
