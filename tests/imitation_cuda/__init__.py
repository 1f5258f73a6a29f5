"""An imitation `cuda` device, on which the CUDA paths run without a GPU. It says nothing of a GPU's kernels.

    PYTHONPATH=$(python tests/imitation_cuda/__init__.py) gradgauge run device=cuda

It has autograd's device thread, a generator of its own, errors for mixed devices, TF32's rounding and sums in
random order. It has no cuBLAS, cuDNN, Triton, streams or CUDA graphs.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

HERE = Path(__file__).parent


@cache
def built():
    """A folder that gives the device to each process which has it on its PYTHONPATH."""
    sources = [HERE / name for name in ("device.cpp", "python_side.py", "sitecustomize.py")]
    home = Path(torch.__file__).parent
    digest = hashlib.sha256(
        b"".join([bytes(home), torch.__version__.encode(), *map(Path.read_bytes, sources)])
    )
    folder = Path(tempfile.gettempdir()) / f"imitation-cuda-{os.getuid()}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        scratch = Path(tempfile.mkdtemp())
        command = ["c++", "-std=c++20", "-shared", "-fPIC", sources[0], "-o", scratch / "device.so"]
        command += [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, check=True)
        for source in sources[1:]:
            shutil.copy(source, scratch)
        scratch.rename(folder)
    return folder


if __name__ == "__main__":
    print(built())
