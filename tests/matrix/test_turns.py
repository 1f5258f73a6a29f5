import os
import subprocess
import sys

import pytest

from gradgauge.runner.locks import timing_turn

RIVAL = """
from gradgauge.runner.locks import timing_turn
print("asking", flush=True)
with timing_turn("cpu"):
    print("timing")
"""


def test_a_job_with_its_own_tmpdir_still_waits_for_anothers_timing(tmp_path):
    with timing_turn("cpu"):
        variables = {**os.environ, "TMPDIR": str(tmp_path)}
        rival = subprocess.Popen(
            [sys.executable, "-c", RIVAL], env=variables, stdout=subprocess.PIPE, text=True
        )
        assert rival.stdout.readline() == "asking\n"
        with pytest.raises(subprocess.TimeoutExpired):
            rival.wait(2)
    assert rival.communicate()[0] == "timing\n"
