import ast
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradgauge.cli import main


@dataclass(frozen=True)
class Written:
    path: Path

    @property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @property
    def header(self):
        return " ".join(self.text.partition("\nimport")[0].replace("#", " ").split())

    @property
    def imports(self):
        nodes = list(ast.walk(ast.parse(self.text)))
        plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        named = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        return {name.partition(".")[0] for name in (*plain, *named)}

    def function(self, name):
        return next(node for node in ast.parse(self.text).body if getattr(node, "name", "") == name)

    def run_with(self, old, new):
        """Run the script with one piece of its text replaced."""
        assert old in self.text
        other = self.path.with_name("changed.py")
        other.write_text(self.text.replace(old, new), encoding="utf-8")
        return subprocess.run([sys.executable, str(other)], capture_output=True, text=True, check=False)


@pytest.fixture
def write(tmp_path):
    def write(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip(), encoding="utf-8")
        return str(tmp_path / name)

    return write


@pytest.fixture
def repro(tmp_path):
    """The command succeeds only if the script has done in a fresh process what the cell did."""

    def repro(case, backend, probe="first_order", *more, form=("--full",)):
        script = tmp_path / "out" / "script.py"
        words = ["repro", case, "--backend", backend, "--probe", probe, "--output", str(script), *form]
        assert main([*words, "--budget", "3600", *more]) == 0
        return Written(script)

    return repro
