"""Virtual machines of unlike speeds report the same processor name."""

from pathlib import Path

import pytest

from gradgauge.base.util import machine
from gradgauge.history.driver import register_machine

X86 = "processor\t: 0\ncpu family\t: {}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\n\n"
ARM = "processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"


@pytest.mark.parametrize(("text", "old", "new"), [(X86, 23, 26), (ARM, "0xd0c", "0xd4f")], ids=["x86", "arm"])
def test_two_generations_of_one_name_are_two_machines(text, old, new, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))  # asv keeps its machines there
    monkeypatch.setattr(machine, "_CPU_INFO", file := tmp_path / "cpuinfo")

    def names(generation):
        file.write_text(text.format(generation))
        return machine.environment("cpu", Path())["cpu"], register_machine()

    assert names(old) == names(old)
    assert not set(names(old)) & set(names(new))
