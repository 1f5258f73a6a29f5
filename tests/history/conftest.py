import json
import os
import subprocess
import sys

import pytest


class Scratch:
    """A git repository in which asv runs, with a home folder of its own."""

    def __init__(self, folder):
        self.root = folder / "repository"
        self.root.mkdir()
        self.variables = {**os.environ, "HOME": str(folder)}
        self.git("init", "-b", "main")

    def git(self, *words):
        who = ["-c", "user.name=Tester", "-c", "user.email=tester@example.invalid"]
        done = self._run(["git", *who, *words])
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text if isinstance(text, str) else json.dumps(text))
        self.git("add", *files)
        self.git("commit", "-m", f"Write {', '.join(files)}")
        return self.git("rev-parse", "HEAD")

    def python(self, module, *words):
        return self._run([sys.executable, "-m", module, *words])

    def _run(self, words):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(words, cwd=self.root, env=self.variables, text=True, **streams)


@pytest.fixture
def scratch(tmp_path):
    return Scratch(tmp_path)
