"""The CUDA tests that need no Triton, on an imitation of the device."""

import os
import subprocess
import sys

import pytest
import torch

import gradgauge
import imitation_cuda
from gradgauge.errors import UsageError


@pytest.mark.skipif(bool(torch.version.cuda), reason="needs torch's CPU wheel")
def test_the_cuda_paths_run_on_the_imitation(request):
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-rs", "tests/on_cuda"]
    settings = {**os.environ, "PYTHONPATH": str(imitation_cuda.built())}
    done = subprocess.run(command, cwd=request.config.rootpath, env=settings, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_inductors_cuda_graphs_are_refused():
    with pytest.raises(UsageError, match=r"torch\.cuda\.graph"):
        gradgauge.compile(torch.sin, **{"triton.cudagraphs": True})
