"""The page of findings, from the corpus and the verdicts on record.

    python tools/findings.py

Shrinking takes from half a minute to several for each fault, so a script that is there already is kept.
Delete a fault's file to have it made again. A new script is run under each release.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

from running_scripts import CANNOT_RUN, FAILS, PASSES, outcomes

from gradgauge.results import Verdict
from gradgauge.runner.catalog import BUILT_IN, known_faults, read_yaml
from gradgauge.runner.isolation import share_cores
from gradgauge.runner.releases import parse_releases, provide

FOLDER = Path(__file__).parents[1] / "results" / "findings"
RUNS = FOLDER / "runs.json"
RELEASES = ("2.8", "2.13", "2.14", "2.15", "2.16")
SHRUNK_UNDER = "2.13"
_SCRIPT = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_STAGE = re.compile(r"(?:^# First stage that goes wrong|\. At fault): (.*(?:\n#     .*)*)", re.MULTILINE)
_INTRODUCTION = """\
# Findings

These are the faults in [the corpus](../../docs/verdicts.md#known-faults). Each name leads to a text that
can be pasted into a bug report. Its script needs only torch, and exits 1 while the fault is there.
Each script has run on a CPU under torch 2.8, 2.13, 2.14, 2.15 and 2.16.
`python tools/findings.py` writes this folder.

| Fault | What goes wrong | Stage | The script fails under | Public report |
| --- | --- | --- | --- | --- |
"""


@dataclass(frozen=True)
class Finding:
    name: str
    backend: str
    probe: str
    report: str | None
    verdicts: dict[str, Verdict]
    runs: dict[str, str]

    def reproduced(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, "repro.py")
            cell = self.name, "--backend", self.backend, "--probe", self.probe
            command = sys.executable, "-m", "gradgauge", "repro", *cell, "--output", script
            subprocess.run(command, stdout=subprocess.DEVNULL, check=False)
            return script.read_text(encoding="utf-8") if script.exists() else ""

    @property
    def file(self) -> Path:
        return FOLDER / f"{self.name}.md"

    @property
    def summary(self) -> str:
        return str(import_module(f"gradgauge.corpus.{self.name}").__doc__).partition("\n")[0]

    def stored_script(self) -> str:
        return "".join(_SCRIPT.findall(self.file.read_text(encoding="utf-8"))) if self.file.exists() else ""

    def releases_where(self, outcome: str) -> str:
        return ", ".join(release for release in RELEASES if self.runs.get(release) == outcome)

    def row(self) -> str:
        having = self.releases_where(FAILS)
        report = f"[{self.report.rpartition('/')[2]}]({self.report})" if self.report else "none known"
        stage = _stage(self.stored_script())
        return f"| [`{self.name}`]({self.file.name}) | {self.summary} | {stage} | {having} | {report} |\n"

    def text(self, script: str) -> str:
        versions = ", ".join(f"{release} `{self.verdicts.get(release, 'not run')}`" for release in RELEASES)
        runs = [
            f"{x} under {self.releases_where(x)}"
            for x in (FAILS, PASSES, CANNOT_RUN)
            if self.releases_where(x)
        ]
        return (
            f"# {self.name}\n\n{self.summary}\n\n"
            f"- Stage at fault: {_stage(script)}\n- This script {'; it '.join(runs)}.\n"
            f"- The corpus's whole case, by torch version: {versions}\n"
            f"- Public report: {self.report or 'none known'}\n\n```python\n{script}```\n"
        )

    def write(self) -> bool:
        if not self.file.exists():
            self.runs.clear()
        if script := self.stored_script() or self.reproduced():
            self.file.write_text(self.text(script), encoding="utf-8")
        return bool(script)


def _stage(script: str) -> str:
    (lines,) = _STAGE.findall(script)
    return " ".join(lines.replace("\n#", "").split()).removesuffix(".")


def findings() -> Iterator[Finding]:
    records = {
        release: read_yaml(BUILT_IN / "verdicts" / f"torch-{release}-cpu.yaml") for release in RELEASES
    }
    runs = json.loads(RUNS.read_bytes())
    for name, scenario in known_faults().items():
        backend, (probe, *_) = next(iter(scenario["default_cells"].items()))
        verdicts = {
            release: Verdict(verdict)
            for release, record in records.items()
            if (verdict := record.get(name, {}).get(backend, {}).get(probe))
        }
        if verdicts[SHRUNK_UNDER].is_fault:
            yield Finding(name, backend, probe, scenario.get("report"), verdicts, runs.get(name, {}))


def index() -> str:
    return _INTRODUCTION + "".join(finding.row() for finding in findings() if finding.file.exists())


def run_scripts(every: list[Finding], release: str) -> None:
    due = {x.name: x for x in every if x.file.exists() and release not in x.runs}
    for environment in provide(parse_releases(release)).values() if due else ():
        scripts = {name: finding.stored_script() for name, finding in due.items()}
        for name, outcome in environment.call(partial(outcomes, scripts)).items():
            due[name].runs[release] = outcome
            due[name].write()
    rows = (f"{json.dumps(finding.name)}: {json.dumps(finding.runs)}" for finding in every)
    RUNS.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    every = list(findings())
    with ThreadPoolExecutor(share_cores()[0]) as pool:
        written = list(pool.map(Finding.write, every))
    for release in RELEASES:
        run_scripts(every, release)
    (FOLDER / "README.md").write_text(index(), encoding="utf-8")
    if missing := [
        finding.name for finding, is_written in zip(every, written, strict=True) if not is_written
    ]:
        sys.exit(f"No script was made for {', '.join(missing)}. `gradgauge repro` says why.")


if __name__ == "__main__":
    main()
