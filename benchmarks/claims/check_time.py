"""The time of `check --for training` on the README's model, against a bare `check`, both from cold caches.

python benchmarks/claims/check_time.py [THE PYTHON OF ANOTHER VERSION, FOR THE BARE CHECK]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")


def seconds(python: str, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0])
        # Inductor keeps its precompiled headers in the temporary folder.
        cold = {name: f"{folder}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "GRADGAUGE_CACHE_DIR")}
        command = [python, "-m", "gradgauge", "check", "model.py", *flags]
        started = time.perf_counter()
        done = subprocess.run(
            command, cwd=folder, env={**os.environ, **cold, "TMPDIR": folder}, capture_output=True
        )
        assert done.returncode in (0, 1) and b"Verdicts" in done.stdout, done.stderr.decode()
        return time.perf_counter() - started


if __name__ == "__main__":
    bare = seconds(sys.argv[1] if sys.argv[1:] else sys.executable)
    training = seconds(sys.executable, "--for", "training")
    print(f"bare: {bare:.0f} s; --for training: {training:.0f} s; ratio: {training / bare:.2f}")
