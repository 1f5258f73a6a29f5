"""torch's switches for reduced precision can be set and read without a GPU."""

import subprocess
import sys

import pytest
import torch

PROGRAM = """
import torch
from torch import backends
from gradgauge.base.util.devices import full_float32, matmul_precision, one_precision

def precisions():
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    return [switch.fp32_precision for switch in switches]

{setting}
before = precisions()
with full_float32(torch.device("cuda")):
    assert not {{"tf32", "bf16"}} & {{*precisions(), matmul_precision()}}, precisions()
    assert not backends.cuda.matmul.allow_tf32
for asked in (None, True, False):
    with one_precision(torch.device("cuda"), asked) as tf32:
        assert [now == "tf32" for now in precisions()[:3]] == [tf32] * 3 == [asked is not False] * 3
assert [now == was or was == "none" for now, was in zip(precisions(), before)] == [True] * 4, precisions()
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(
    "setting",
    [
        "backends.cuda.matmul.allow_tf32 = True",
        "torch.set_float32_matmul_precision('medium')",
        "backends.fp32_precision = 'tf32'",
        "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_tf32_is_off_for_verdicts_and_uniform_for_timings_however_the_case_turned_it_on(setting):
    subprocess.run([sys.executable, "-c", PROGRAM.format(setting=setting)], check=True)
