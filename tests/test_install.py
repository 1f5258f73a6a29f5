import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("suite", "configs"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.is_file()}

    wanted = files(source / "suite" / "gradgauge") | {"configs" / path for path in files(source / "configs")}
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, source], check=True, capture_output=True)
    assert wanted - files(site / "gradgauge") == set()
    (metadata,) = site.glob("*.dist-info/METADATA")
    assert re.findall(r"^Requires-Dist: (torch\b(?!_).*)", metadata.read_text(), re.MULTILINE) == [
        "torch>=2.8"
    ]

    program = "import sys, gradgauge.cli; print(gradgauge.__file__); sys.exit(gradgauge.cli.main())"
    run = subprocess.run(
        [
            sys.executable,
            "-c",
            program,
            "run",
            "scenario=pinn",
            "backend=eager",
            "probe=first_order",
            "timing=false",
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(str(site))
    assert list((tmp_path / "outputs").glob("*/index.html"))


def test_the_github_workflow_installs_every_extra_that_make_test_does():
    """Without one, its tests are skipped and the job still passes."""
    given = dict(re.findall(r"^(\w+) := (.+)", (ROOT / "Makefile").read_text(), re.MULTILINE))
    wanted = f'".[{given["TEST_EXTRAS"]}]" {given["TENSORRT"]}'
    assert wanted in (ROOT / ".github/workflows/tests.yml").read_text()


def test_the_workflows_pin_their_tools_and_check_out_on_a_supported_node():
    workflows = {path.stem: path.read_text() for path in (ROOT / ".github/workflows").glob("*.yml")}
    assert not re.findall(r"checkout@v[1-4]\b|setup-python@v[1-5]\b", "".join(workflows.values()))
    assert "--constraint constraints.txt" in workflows["tests"]


def test_the_history_is_kept_on_a_branch():
    """GitHub drops a cache after a week without use."""
    workflow = (ROOT / ".github/workflows/history.yml").read_text()
    assert "--branch history" in workflow and "git push origin history" in workflow
